# FORWARD trainer.sampling.schedulers
# ruff: noqa
# fmt: off
from trainer.sampling.schedulers import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.sampling.schedulers")
