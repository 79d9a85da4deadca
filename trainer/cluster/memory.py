# FORWARD trainer.cluster.device
# ruff: noqa
# fmt: off
from trainer.cluster.device import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cluster.device")
