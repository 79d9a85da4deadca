from torch import Tensor

from trainer.base.errors import RunError
from trainer.config.schema import Precision
from trainer.families.inputs import DTYPES


def cast_for_export(name: str, tensor: Tensor, precision: Precision) -> Tensor:
    cast = tensor.to(DTYPES[precision]) if tensor.is_floating_point() else tensor
    if not cast.isfinite().all():
        raise RunError(f"Nothing was exported: {name} is not finite in {precision} (export.dtype).")
    return cast.contiguous()
