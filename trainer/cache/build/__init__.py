# FORWARD trainer.cache
# ruff: noqa
# fmt: off
from trainer.cache import *
