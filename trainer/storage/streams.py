# FORWARD trainer.storage.location
# ruff: noqa
# fmt: off
from trainer.storage.location import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.storage.location")
