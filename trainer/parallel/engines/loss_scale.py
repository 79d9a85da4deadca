# FORWARD trainer.parallel.engines.base
# ruff: noqa
# fmt: off
from trainer.parallel.engines.base import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.parallel.engines.base")
