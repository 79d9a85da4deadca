# FORWARD trainer.data.sources.non_training_images
# ruff: noqa
# fmt: off
from trainer.data.sources.non_training_images import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.data.sources.non_training_images")
