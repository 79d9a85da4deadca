# FORWARD trainer.families.loading.conversion
# ruff: noqa
# fmt: off
from trainer.families.loading.conversion import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.families.loading.conversion")
