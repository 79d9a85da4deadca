# FORWARD trainer.data.buckets
# ruff: noqa
# fmt: off
from trainer.data.buckets import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.buckets")
