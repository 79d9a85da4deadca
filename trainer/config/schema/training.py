"""What is trained, and how."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from trainer.config.schema.values import Beta, Precision, Rank, Section, Share, Switch, SwitchOrShare, Text

DEFAULT_STEPS = 1000
_LEAST_PRODIGY_LR = 0.01  # a rate meant for AdamW would train nothing
_EXCLUSIVE = (("fp8_products", "quantise"), ("fp8_products", "offload_blocks"), ("cuda_graphs", "offload_blocks"))


class LoraConfig(Section):
    kind: Literal["lora", "dora", "lokr"] = "lora"
    """DoRA also trains the length of each row of a weight. LoKr adds a Kronecker product."""
    rank: Rank = 16
    """The adapters' inner width."""
    alpha: PositiveFloat | None = None
    """The adapters are scaled by alpha / rank. Default: the rank."""
    rank_stabilised: bool = False
    """rsLoRA: scale by alpha / sqrt(rank) instead."""
    targets: Annotated[list[Text], Field(min_length=1)] | None = None
    """Endings of the names of the layers to adapt, where `*` is any text. Default: the family's."""
    ranks: dict[Text, Rank] = {}
    """Other ranks for some layers, such as `{to_q: 4}`, at the same scale. The first ending that fits counts."""
    factor: Annotated[int, Field(ge=2, le=4096)] | None = None
    """The longest side of LoKr's first matrix. Default: about the root of the layer's side."""
    text_encoder: bool = False
    """Also adapt the text encoders' attention and feed-forwards, at `rank`. For SD and SDXL."""
    init_from: Text | None = None
    """A LoRA file to go on from. Its layers keep their ranks, and `targets` adds further ones."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.factor and self.kind != "lokr":
            raise ValueError("has `factor`, which is for the kind lokr")
        if self.init_from and self.kind != "lora":
            raise ValueError(f"has `init_from`, which is for the kind lora, not {self.kind}")
        if self.text_encoder and self.kind == "lokr":
            raise ValueError("has `text_encoder`, but diffusers cannot load a LoKr into a text encoder")
        return self

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / (math.sqrt(self.rank) if self.rank_stabilised else self.rank)


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """Optimizer steps. Default: 1000, unless `epochs` is set."""
    epochs: PositiveInt | None = None
    """Passes over the data, instead of `steps`."""
    batch_size: PositiveInt = 4
    """Images in one micro-batch."""
    global_batch_size: PositiveInt | None = None
    """Images in one step; a multiple of `batch_size`. Default: `batch_size` x ranks, or the checkpoint's."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` follows the launcher, then takes bf16 on recent GPUs, fp16 on older ones and fp32 on CPU."""
    compile: Switch = "auto"
    """Compile the repeated blocks. `auto` does from 1000 micro-batches a rank, or if the launcher asks."""
    cuda_graphs: bool = False
    """Record each bucket's pass once, and replay it without Python. For `ddp`, and captions of one length."""
    attention: Literal["auto", "cudnn", "flash", "efficient", "math"] = "auto"
    """The attention kernel to use wherever it can be. `auto` is torch's choice."""
    fp8_products: bool = False
    """Multiply in fp8 in the repeated blocks, through torchao. For `ddp`, and worth it only when compiled."""
    deterministic: bool = False
    """Use only GPU kernels that always give the same bits, so that a resume does too. It is slower."""
    gradient_checkpointing: SwitchOrShare = "auto"
    """Recompute activations to save memory, in all blocks or a share such as 0.5. `auto` takes the least that fits."""
    quantise: Literal["none", "int8", "fp8", "nf4"] = "none"
    """Hold the frozen linear layers of the repeated blocks in 8 or 4 bits. For a LoRA under `ddp`."""
    offload_blocks: Share = 0.0
    """The share of those blocks whose frozen linear layers wait in host memory. For a LoRA under `ddp`."""
    stochastic_rounding: bool = False
    """Hold weights, gradients and moments in bf16, in half the memory. For `full` with `adamw` under `ddp`."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    log_every: PositiveInt = 10
    """Steps between lines of `metrics.jsonl`."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("has both steps and epochs; keep one")
        if self.global_batch_size and self.global_batch_size % self.batch_size:
            raise ValueError(
                f"has global_batch_size {self.global_batch_size}, "
                f"which is not a multiple of batch_size {self.batch_size}"
            )
        for first, second in _EXCLUSIVE:
            if self.uses(first) and self.uses(second):
                raise ValueError(f"has both {first} and {second}, which do not work together")
        if self.deterministic and self.attention == "cudnn":
            raise ValueError("has deterministic, which the attention cudnn is not")
        if self.stochastic_rounding and self.precision not in ("auto", "bf16"):
            raise ValueError(f"has stochastic_rounding, which needs the precision bf16, not {self.precision}")
        return self

    def uses(self, key: str) -> bool:
        return getattr(self, key) != TrainConfig.model_fields[key].default


class TimestepsConfig(Section):
    distribution: Literal["auto", "uniform", "logit_normal", "mode", "cosmap"] = "auto"
    """How noise levels are drawn. `auto` is uniform for SD and SDXL, and logit-normal for flow matching."""
    logit_mean: float = 0.0
    """The logit-normal's location. Higher means more noise."""
    logit_std: PositiveFloat = 1.0
    """Its scale."""
    mode_scale: Annotated[float, Field(ge=-1, le=1.75)] = 1.29
    """How strongly `mode` favours middle levels."""
    shift: PositiveFloat | None = None
    """Moves levels towards noise; 1 leaves them. Default: as the model samples an image of that size."""
    range: tuple[Share, Share] = (0.0, 1.0)
    """Levels are squeezed into this part of the way from the image, 0, to pure noise, 1."""

    @field_validator("range")
    @classmethod
    def _check_order(cls, ends: tuple[float, float]) -> tuple[float, float]:
        if ends[0] >= ends[1]:
            raise ValueError("should go from a lower level to a higher one")
        return ends


class LossConfig(Section):
    kind: Literal["mse", "huber"] = "mse"
    """Huber's loss gives less weight to large errors."""
    huber_delta: PositiveFloat = 0.1
    """The error at which it turns from a square into a line."""
    min_snr_gamma: PositiveFloat | None = None
    """Weigh down levels whose signal-to-noise ratio is above this. 5 is usual."""
    noise_offset: NonNegativeFloat = 0.0
    """The deviation of noise that is added to each whole channel, which teaches dark and bright images."""


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw8bit", "adafactor", "prodigy", "schedulefree"] = "adamw"
    """All but `adamw` need the strategy `ddp`."""
    lr: PositiveFloat = 1e-4
    """The peak learning rate. It is never scaled by the number of ranks."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Optimizer steps over which the rate rises to `lr`."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay of Adam's moments."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay."""
    lora_plus: PositiveFloat = 1.0
    """LoRA+: the up matrices' rate is this many times `lr`. 4 to 16 is usual."""
    text_encoder_lr: PositiveFloat | None = None
    """The peak rate of `lora.text_encoder`. Default: `lr`."""
    d_coef: PositiveFloat = 1.0
    """Multiplies the rate that Prodigy finds."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        has_one_rate = self.lora_plus == 1 and self.text_encoder_lr in (None, self.lr)
        if self.name == "prodigy" and (self.lr < _LEAST_PRODIGY_LR or not has_one_rate):
            raise ValueError(
                "is prodigy, which finds one rate for all weights; set lr to 1, and no lora_plus or text_encoder_lr"
            )
        if self.name == "schedulefree" and (self.schedule != "constant" or not self.betas[0]):
            raise ValueError("is schedulefree, which needs the schedule `constant` and a first beta above 0")
        return self


class EmaConfig(Section):
    decay: Beta | None = None
    """Keep a moving average of the trained weights, and export that. 0.999 averages about the last 1000 steps."""
    on_cpu: bool = False
    """Hold it in host memory, which costs a copy in every step. For `ddp`; ZeRO's `offload` includes it."""


class DistributedConfig(Section):
    strategy: Literal["auto", "ddp", "zero1", "zero2", "zero3", "fsdp2"] = "auto"
    """How ranks share the model. `auto` follows the launcher's config, and is otherwise `ddp`."""
    offload: Literal["auto", "none", "optimizer", "weights", "all"] = "auto"
    """What ZeRO keeps in host memory. The weights need `zero3`. `auto` follows the launcher's config."""
    shard_size: PositiveInt | None = None
    """The ranks that share one copy of the model under `fsdp2`. Default: those of a node."""
    deepspeed_config: Text | None = None
    """A DeepSpeed JSON file. Default: the one that the launcher's config names."""
    timeout: PositiveFloat = 600
    """Seconds that an ordinary step may take, and that ranks wait for each other to start (30 at least)."""
    stall_timeout: PositiveFloat = 1800
    """Seconds that a long phase may go without progress."""
    heartbeat_timeout: PositiveFloat = 60
    """Seconds that a rank may be silent."""
    probe: bool = True
    """Try real collectives in child processes before the model loads."""
    probe_timeout: PositiveFloat = 60
    """Seconds that each try may take, after its imports."""
    fallback: bool = True
    """If the probe fails, turn off as few of NCCL's transports as make it pass."""
