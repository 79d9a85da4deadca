# FORWARD trainer.memory.advice
# ruff: noqa
# fmt: off
from trainer.memory.advice import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.memory.advice")
