# FORWARD trainer.checkpoint.retention
# ruff: noqa
# fmt: off
from trainer.checkpoint.retention import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.checkpoint.retention")
