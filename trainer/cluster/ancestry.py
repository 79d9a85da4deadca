# FORWARD trainer.cluster.topology
# ruff: noqa
# fmt: off
from trainer.cluster.topology import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cluster.topology")
