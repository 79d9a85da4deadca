# FORWARD trainer.commands.plan
# ruff: noqa
# fmt: off
from trainer.commands.plan import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.commands.plan")
