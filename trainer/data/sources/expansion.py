# FORWARD trainer.data.sources.base
# ruff: noqa
# fmt: off
from trainer.data.sources.base import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.sources.base")
