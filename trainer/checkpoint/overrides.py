# FORWARD trainer.export.overrides
# ruff: noqa
# fmt: off
from trainer.export.overrides import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.export.overrides")
