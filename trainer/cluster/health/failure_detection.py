# FORWARD trainer.cluster.failure_detection
# ruff: noqa
# fmt: off
from trainer.cluster.failure_detection import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cluster.failure_detection")
