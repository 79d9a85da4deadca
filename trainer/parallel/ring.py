# FORWARD trainer.parallel.context
# ruff: noqa
# fmt: off
from trainer.parallel.context import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.parallel.context")
