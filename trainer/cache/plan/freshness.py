# FORWARD trainer.cache.freshness
# ruff: noqa
# fmt: off
from trainer.cache.freshness import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.freshness")
