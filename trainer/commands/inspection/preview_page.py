# FORWARD trainer.commands.preview
# ruff: noqa
# fmt: off
from trainer.commands.preview import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.commands.preview")
