"""What `steadytune selftest` tries, in order."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True, eq=False)
class Check:
    """A short run with these settings, whose losses and gradients are compared with a plain run's on the CPU."""

    name: str
    settings: Mapping[str, object] = field(default_factory=dict)
    tolerance: float = 2e-3
    """The largest relative error. Those of lower precisions are about three times what a CPU gives."""
    models: tuple[str, ...] = ("flux1",)
    method: str = "lora"
    is_timed: bool = False
    """Whether its last setting is one for speed."""
    resumes: bool = False
    needs_ranks: bool = False
    slowness: int = 1
    """A factor on the deadline."""


class Outcome(NamedTuple):
    result: Literal["passed", "failed", "skipped"]
    detail: str
    speedup: float | None = None


_BOTH = ("sdxl", "flux1")
_16_BITS = {"train.precision": "auto"}  # on a GPU

REFERENCE = Check("cpu")
DEVICE = Check("device", models=_BOTH)
CHECKS = (
    REFERENCE,
    DEVICE,
    Check("bf16", {"train.precision": "bf16"}, 0.15, _BOTH, is_timed=True),
    Check("fp16", {"train.precision": "fp16"}, 0.02, _BOTH, is_timed=True),
    Check("resume", {"train.deterministic": True}, models=_BOTH, resumes=True),
    Check("compile", {"train.compile": True}, is_timed=True, slowness=4),
    Check("quantise-int8", {"train.quantise": "int8"}, 0.02),
    Check("quantise-fp8", {"train.quantise": "fp8"}, 0.1),
    Check("quantise-nf4", {"train.quantise": "nf4"}, 0.4),
    Check("fp8-products", {"train.precision": "bf16", "train.fp8_products": True}, 0.2),
    Check("offload-blocks", {"train.offload_blocks": 1, "train.gradient_checkpointing": True}),
    Check("stochastic-rounding", {"train.precision": "bf16", "train.stochastic_rounding": True}, 0.15, method="full"),
    *(
        Check(f"attention-{kernel}", _16_BITS | {"train.attention": kernel}, 0.15, is_timed=True)
        for kernel in ("cudnn", "flash", "efficient", "math")
    ),
    Check("cuda-graphs", {"train.cuda_graphs": True}, is_timed=True),
    *(
        Check(strategy, {"distributed.strategy": strategy, "distributed.probe": strategy == "ddp"}, needs_ranks=True)
        for strategy in ("ddp", "zero1", "zero2", "zero3", "fsdp2")
    ),
    # In fp16, where a copy that took the quantised bytes for numbers would damage the most of them.
    Check(
        "fsdp2-quantise",
        {"distributed.strategy": "fsdp2", "train.quantise": "int8", "train.precision": "fp16"},
        0.03,
        needs_ranks=True,
    ),
    Check("fsdp2-offload", {"distributed.strategy": "fsdp2", "distributed.offload": "all"}, needs_ranks=True),
    Check("zero3-offload", {"distributed.strategy": "zero3", "distributed.offload": "all"}, needs_ranks=True),
)
