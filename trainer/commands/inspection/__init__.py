# FORWARD trainer.commands
# ruff: noqa
# fmt: off
from trainer.commands import *
