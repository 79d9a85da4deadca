# FORWARD trainer.cluster.control_plane
# ruff: noqa
# fmt: off
from trainer.cluster.control_plane import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cluster.control_plane")
