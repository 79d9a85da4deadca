# FORWARD trainer.cluster.guardian
# ruff: noqa
# fmt: off
from trainer.cluster.guardian import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cluster.guardian")
