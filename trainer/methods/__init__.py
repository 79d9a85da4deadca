"""What a run trains: a LoRA, the whole denoiser, or a ControlNet. No code outside this package tells them apart."""

from trainer.config import Config
from trainer.families import Family
from trainer.methods.base import Method
from trainer.methods.controlnet import ControlNetMethod
from trainer.methods.full import FullMethod
from trainer.methods.lora.method import LoraMethod
from trainer.methods.trained import Trained

__all__ = ["METHODS", "Method", "Trained", "create_method", "method_of_weights"]

METHODS: dict[str, type[Method]] = {"lora": LoraMethod, "full": FullMethod, "controlnet": ControlNetMethod}


def create_method(config: Config, family: Family) -> Method:
    """The method that the config asks for. Creating it reads no file."""
    return METHODS[config.method](config, family)


def method_of_weights(trained: Trained, config: Config, family: Family) -> Method:
    """The method whose result `trained` is. `--checkpoint` may name a LoRA file under a config with `method: full`."""
    if config.has_controlnet:
        return ControlNetMethod(config, family)
    if trained.lora:
        return LoraMethod(config, family)
    return FullMethod(config, family)
