# FORWARD trainer.cluster.preflight
# ruff: noqa
# fmt: off
from trainer.cluster.preflight import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cluster.preflight")
