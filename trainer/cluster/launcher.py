"""What the user chose in the launcher's flags or config file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class LauncherChoices:
    """`accelerate launch` exports its defaults too. They are not choices, and become None here."""

    precision: str | None
    dynamo_backend: str | None
    accumulation_steps: int | None
    sharding: str | None
    use_cpu: bool
    dropped_ranks: bool
    """Several ranks were asked for, and the launcher silently started one."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        def chosen(name: str, *defaults: str) -> str | None:
            value = environment.get(f"ACCELERATE_{name}", "").lower()
            return None if value in ("", "no", "false", "none", "auto", *defaults) else value

        accumulation = chosen("GRADIENT_ACCUMULATION_STEPS", "1")
        return cls(
            precision=chosen("MIXED_PRECISION"),
            dynamo_backend=chosen("DYNAMO_BACKEND"),
            accumulation_steps=int(accumulation) if accumulation else None,
            sharding="DeepSpeed" if chosen("USE_DEEPSPEED") else "FSDP" if chosen("USE_FSDP") else None,
            use_cpu=chosen("USE_CPU", "0") is not None,
            dropped_ranks={"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= set(environment) and "RANK" not in environment,
        )
