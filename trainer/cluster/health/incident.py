# FORWARD trainer.cluster.incident
# ruff: noqa
# fmt: off
from trainer.cluster.incident import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cluster.incident")
