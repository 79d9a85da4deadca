# FORWARD trainer.diagnosis.machine
# ruff: noqa
# fmt: off
from trainer.diagnosis.machine import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.diagnosis.machine")
