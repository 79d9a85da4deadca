# FORWARD trainer.cache.reader
# ruff: noqa
# fmt: off
from trainer.cache.reader import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.reader")
