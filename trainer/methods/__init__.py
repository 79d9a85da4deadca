"""What a run trains: a LoRA, the whole denoiser, or a ControlNet. No code outside this package tells them apart."""

from trainer.config import Config
from trainer.families import Family
from trainer.methods.base import Method
from trainer.methods.controlnet import ControlNetMethod
from trainer.methods.full import FullMethod
from trainer.methods.lora.method import LoraMethod
from trainer.methods.trained import Trained

__all__ = ["Method", "Trained", "create_method", "fixed_keys", "method_of_weights"]

_METHODS: dict[str, type[Method]] = {"lora": LoraMethod, "full": FullMethod, "controlnet": ControlNetMethod}


def create_method(config: Config, family: Family) -> Method:
    """The method that the config asks for. Creating it reads no file."""
    return _METHODS[config.method](config, family)


def fixed_keys(config: Config) -> tuple[str, ...]:
    """The keys of the config's method that a resume must refuse to change, since its parameters would not fit."""
    return _METHODS[config.method].fixed_keys


def method_of_weights(trained: Trained, config: Config, family: Family) -> Method:
    """The method whose result `trained` is. `--checkpoint` may name a LoRA file under a config with `method: full`."""
    if config.has_controlnet:
        return ControlNetMethod(config, family)
    if trained.lora:
        return LoraMethod(config, family)
    return FullMethod(config, family)
