from trainer.config import Config
from trainer.families import Family
from trainer.methods import create_method
from trainer.methods.lora.switch import ADAPTER  # noqa FORWARD


def choose_adapters(config: Config, family: Family, initial: object) -> dict[str, int]:
    return create_method(config, family).choose_adapters(reads_files=bool(initial))
