# FORWARD trainer.cache.keys
# ruff: noqa
# fmt: off
from trainer.cache.keys import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.keys")
