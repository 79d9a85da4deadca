# FORWARD trainer.parallel.engines.ddp
# ruff: noqa
# fmt: off
from trainer.parallel.engines.ddp import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.parallel.engines.ddp")
