# FORWARD trainer.families.tokens
# ruff: noqa
# fmt: off
from trainer.families.tokens import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.families.tokens")
