# FORWARD trainer.data.sources.name_matching
# ruff: noqa
# fmt: off
from trainer.data.sources.name_matching import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.sources.name_matching")
