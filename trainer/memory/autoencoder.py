# FORWARD trainer.memory.tracing
# ruff: noqa
# fmt: off
from trainer.memory.tracing import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.memory.tracing")
