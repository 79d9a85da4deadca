# FORWARD trainer.data.validation_split
# ruff: noqa
# fmt: off
from trainer.data.validation_split import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.validation_split")
