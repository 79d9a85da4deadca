# FORWARD trainer.families.models.controlnets
# ruff: noqa
# fmt: off
from trainer.families.models.controlnets import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.families.models.controlnets")
