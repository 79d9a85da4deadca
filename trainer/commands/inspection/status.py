# FORWARD trainer.commands.status
# ruff: noqa
# fmt: off
from trainer.commands.status import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.commands.status")
