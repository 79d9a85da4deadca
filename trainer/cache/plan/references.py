# FORWARD trainer.cache.pairing
# ruff: noqa
# fmt: off
from trainer.cache.pairing import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.pairing")
