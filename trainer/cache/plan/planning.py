# FORWARD trainer.cache.planning
# ruff: noqa
# fmt: off
from trainer.cache.planning import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.planning")
