# FORWARD trainer.cache.held_out
# ruff: noqa
# fmt: off
from trainer.cache.held_out import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.held_out")
