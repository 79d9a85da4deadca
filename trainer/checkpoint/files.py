# FORWARD trainer.checkpoint.tensor_files
# ruff: noqa
# fmt: off
from trainer.checkpoint.tensor_files import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.checkpoint.tensor_files")
