# FORWARD trainer.cache.data_checks
# ruff: noqa
# fmt: off
from trainer.cache.data_checks import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.data_checks")
