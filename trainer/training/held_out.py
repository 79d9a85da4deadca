# FORWARD trainer.training.data_set
# ruff: noqa
# fmt: off
from trainer.training.data_set import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.training.data_set")
