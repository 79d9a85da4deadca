# FORWARD trainer.cache.encoding
# ruff: noqa
# fmt: off
from trainer.cache.encoding import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.encoding")
