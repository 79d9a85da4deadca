# FORWARD trainer.base.process
# ruff: noqa
# fmt: off
from trainer.base.process import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.base.process")
