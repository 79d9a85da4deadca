from trainer.config.schema import Precision
from trainer.errors import RunError
from trainer.families.base import DTYPES, Tensors


def cast_for_export(weights: Tensors, precision: Precision) -> Tensors:
    cast = {
        name: tensor.to(DTYPES[precision]) if tensor.is_floating_point() else tensor for name, tensor in weights.items()
    }
    for name, tensor in cast.items():
        if not tensor.isfinite().all():
            raise RunError(f"Nothing was exported: {name} is not finite in {precision} (export.dtype).")
    return cast
