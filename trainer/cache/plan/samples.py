# FORWARD trainer.cache.samples
# ruff: noqa
# fmt: off
from trainer.cache.samples import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.samples")
