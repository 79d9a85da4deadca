# FORWARD trainer.demo.shapes
# ruff: noqa
# fmt: off
from trainer.demo.shapes import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.demo.shapes")
