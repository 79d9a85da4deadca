# FORWARD trainer.cli.machine
# ruff: noqa
# fmt: off
from trainer.cli.machine import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cli.machine")
