"""Which of torch's kernels a run uses."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.config.schema import TrainConfig
from trainer.errors import UsageError
from trainer.extras import import_extra
from trainer.families import Family
from trainer.model.quantisation import import_quantiser

# Each backend falls back to the later ones for inputs that it cannot take, such as a mask or the VAE's one wide head.
_ATTENTION = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_FIRST_WITH_FP8 = (8, 9)
_FP8_SIDE_MULTIPLE = 16


def check_kernels(train: TrainConfig, family: Family, device: torch.device) -> None:
    """Refuse kernels that this device or family cannot use, before the preprocessing."""
    import_quantiser(train.quantise)
    on_gpu = device.type == "cuda"
    if train.fp8_products:
        _float8()
        if on_gpu and torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
            name = torch.cuda.get_device_name(device)
            raise UsageError(f"train.fp8_products needs an RTX 40, an L4, an H100 or later, and this is {name}.")
    if train.cuda_graphs and family.text and family.text.is_trimmed:
        raise UsageError(f"train.cuda_graphs needs captions of one length, and {family.name}'s vary.")
    if not on_gpu and (train.cuda_graphs or train.attention in ("cudnn", "efficient")):
        key = "train.cuda_graphs" if train.cuda_graphs else f"train.attention {train.attention}"
        raise UsageError(f"{key} needs a GPU, and this rank has none.")


@contextmanager
def chosen_kernels(train: TrainConfig) -> Iterator[None]:
    with ExitStack() as undo:
        if train.attention != "auto":
            order = list(_ATTENTION.values())[list(_ATTENTION).index(train.attention) :]
            undo.enter_context(sdpa_kernel(order, set_priority=True))
            # The compiler's cache does not know of this choice, and would hand back another's code.
            tag = torch.compiler.config.patch(cache_key_tag=train.attention)  # type: ignore[attr-defined]
            undo.enter_context(tag)
        if train.deterministic:
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)  # the compiler follows it, and stops timing its reductions
        yield


def multiply_in_fp8(blocks: Sequence[nn.Module]) -> None:
    """Run the blocks' matmuls in fp8, except the adapters'. Operands are scaled and quantised; the weights stay."""

    def suits(layer: nn.Linear, name: str) -> bool:
        return "lora_" not in name and not any(side % _FP8_SIDE_MULTIPLE for side in layer.weight.shape)

    float8 = _float8()
    settings = float8.Float8LinearConfig(pad_inner_dim=True)  # the number of tokens can be any
    for block in blocks:
        float8.convert_to_float8_training(block, module_filter_fn=suits, config=settings)


def _float8() -> Any:
    return import_extra("torchao.float8", "quantise", "train.fp8_products")
