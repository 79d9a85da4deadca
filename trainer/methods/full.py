"""`method: full`: every weight of the denoiser is trained, and the export is a whole model."""

from collections.abc import Collection

from trainer.base.errors import UsageError
from trainer.methods.base import Method, UsageExample


class FullMethod(Method):
    title = "full fine-tune"

    def export_formats(self, asked: Collection[str] = (), strength: float = 1) -> list[str]:
        formats = self._among_known_formats(asked)
        if "lora" in formats:
            raise UsageError("This is a full model, so there is no LoRA to export.")
        if formats:
            return formats
        return ["pipeline", "single-file"] if self.config.export.single_file else ["pipeline"]

    def usage(self, base_model: str) -> UsageExample:
        pipeline_class = self.family.components.pipeline_class
        line = f'pipeline = {pipeline_class}.from_pretrained("pipeline")  # in this folder'
        return UsageExample([pipeline_class], [line])
