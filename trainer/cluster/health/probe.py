# FORWARD trainer.cluster.probe
# ruff: noqa
# fmt: off
from trainer.cluster.probe import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cluster.probe")
