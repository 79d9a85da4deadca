# FORWARD trainer.config.error_messages
# ruff: noqa
# fmt: off
from trainer.config.error_messages import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.config.error_messages")
