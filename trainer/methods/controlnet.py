"""`method: controlnet`: a ControlNet (Zhang et al. 2023) is trained beside the frozen denoiser.

The family builds the ControlNet and calls it, since both differ from one model to the next.
"""

from collections.abc import Collection
from typing import Any

from trainer.base.errors import UsageError
from trainer.config.schema import ControlNetConfig
from trainer.families.models.controlnets import CONTROLNET, ControlledComponents
from trainer.methods.base import Method, UsageExample, loader_name


class ControlNetMethod(Method):
    title = "ControlNet"
    network = CONTROLNET
    exported_copies = 1
    fixed_keys = tuple(f"controlnet.{key}" for key in ControlNetConfig.model_fields)

    def export_formats(self, asked: Collection[str] = (), strength: float = 1) -> list[str]:
        if strength != 1:
            raise UsageError("--strength cannot be exported for a ControlNet. Its pipeline takes a conditioning scale.")
        if others := set(asked) - {"controlnet"}:
            raise UsageError(f"This is a ControlNet, so there is no format `{min(others)}`, only controlnet.")
        return ["controlnet"]

    def architecture(self, file_format: str) -> str:
        return f"{self.family.architecture}/controlnet"

    def pipeline_options(self, strength: float) -> dict[str, Any]:
        return {"controlnet_conditioning_scale": float(strength)}

    @property
    def hub_tags(self) -> list[str]:
        return ["controlnet"]

    def usage(self, base_model: str) -> UsageExample:
        components = self.family.components
        assert isinstance(components, ControlledComponents)
        pipeline_class = components.kind.pipeline_class
        model_class = components.kind.model_class
        lines = [
            f'controlnet = {model_class}.from_pretrained("controlnet")  # in this folder',
            f"pipeline = {pipeline_class}.{loader_name(base_model)}({base_model!r}, controlnet=controlnet)",
        ]
        return UsageExample([pipeline_class, model_class], lines)
