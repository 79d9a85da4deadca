# FORWARD trainer.cluster
# ruff: noqa
# fmt: off
from trainer.cluster import *
