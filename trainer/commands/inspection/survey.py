# ruff: noqa
from trainer.cache.data_checks import checked_plan
from trainer.config import Config
from trainer.families import Family


class Survey:
    def __init__(self, config: Config, family: Family) -> None:
        self.plan = checked_plan(config, family)
