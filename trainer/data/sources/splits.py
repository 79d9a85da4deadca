# FORWARD trainer.data.sources.paths
# ruff: noqa
# fmt: off
from trainer.data.sources.paths import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.sources.paths")
