# FORWARD trainer.storage.json_files
# ruff: noqa
# fmt: off
from trainer.storage.json_files import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.storage.json_files")
