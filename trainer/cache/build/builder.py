# FORWARD trainer.cache.builder
# ruff: noqa
# fmt: off
from trainer.cache.builder import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.builder")
