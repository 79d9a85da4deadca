# FORWARD trainer.model.networks
# ruff: noqa
# fmt: off
from trainer.model.networks import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.model.networks")
