# FORWARD trainer.data.clips
# ruff: noqa
# fmt: off
from trainer.data.clips import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.clips")
