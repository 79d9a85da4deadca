# FORWARD trainer.config.shipped
# ruff: noqa
# fmt: off
from trainer.config.shipped import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.config.shipped")
