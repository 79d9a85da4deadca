# FORWARD trainer.checkpoint.format
# ruff: noqa
# fmt: off
from trainer.checkpoint.format import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.checkpoint.format")
