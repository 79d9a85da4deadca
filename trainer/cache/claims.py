# FORWARD trainer.cache.manifest
# ruff: noqa
# fmt: off
from trainer.cache.manifest import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.manifest")
