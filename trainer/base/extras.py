# FORWARD trainer.base.optional_imports
# ruff: noqa
# fmt: off
from trainer.base.optional_imports import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.base.optional_imports")
