# FORWARD trainer.cache.prompts
# ruff: noqa
# fmt: off
from trainer.cache.prompts import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.prompts")
