# FORWARD trainer.cache.inventory
# ruff: noqa
# fmt: off
from trainer.cache.inventory import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.inventory")
