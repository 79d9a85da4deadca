# FORWARD trainer.config.writing
# ruff: noqa
# fmt: off
from trainer.config.writing import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.config.writing")
