# FORWARD trainer.cache.scanning
# ruff: noqa
# fmt: off
from trainer.cache.scanning import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.scanning")
