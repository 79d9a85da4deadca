# FORWARD trainer.cache.crops
# ruff: noqa
# fmt: off
from trainer.cache.crops import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.crops")
