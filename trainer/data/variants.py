# FORWARD trainer.data.captions
# ruff: noqa
# fmt: off
from trainer.data.captions import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.captions")
