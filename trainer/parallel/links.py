# FORWARD trainer.parallel.pipefusion
# ruff: noqa
# fmt: off
from trainer.parallel.pipefusion import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.parallel.pipefusion")
