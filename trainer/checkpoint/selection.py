# FORWARD trainer.export.selection
# ruff: noqa
# fmt: off
from trainer.export.selection import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.export.selection")
