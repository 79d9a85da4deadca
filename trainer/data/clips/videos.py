# FORWARD trainer.data.videos
# ruff: noqa
# fmt: off
from trainer.data.videos import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.videos")
