# FORWARD trainer.cache.manifest_writer
# ruff: noqa
# fmt: off
from trainer.cache.manifest_writer import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.cache.manifest_writer")
