# FORWARD trainer.families.inputs.latents
# ruff: noqa
# fmt: off
from trainer.families.inputs.latents import *
import sys, importlib; sys.modules[__name__] = importlib.import_module("trainer.families.inputs.latents")
