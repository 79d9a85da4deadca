# FORWARD trainer.cache.summary
# ruff: noqa
# fmt: off
from trainer.cache.summary import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.summary")
