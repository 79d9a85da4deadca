# FORWARD trainer.storage.retries
# ruff: noqa
# fmt: off
from trainer.storage.retries import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.storage.retries")
