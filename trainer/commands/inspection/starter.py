# FORWARD trainer.commands.init
# ruff: noqa
# fmt: off
from trainer.commands.init import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.commands.init")
