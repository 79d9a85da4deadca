"""Checks that run before any model loads, so that a misconfigured cluster fails in seconds."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any

from pydantic import BaseModel

from trainer.base import activity
from trainer.base.devices import uuid_of
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.deepspeed_json import read_deepspeed_json
from trainer.cluster.health.incident import ClusterError, name_ranks
from trainer.cluster.rendezvous import Member
from trainer.config import Config, flatten, plain_config
from trainer.diagnosis.hazards import hazards_of
from trainer.diagnosis.machine import Machine, describe_machine
from trainer.storage import is_url

log = logging.getLogger(__name__)

_MAY_DIFFER = ("output_dir", "cache.mirror", "cache.mirror_gb", "model.base", "model.vae")  # and every `path`


class Facts(BaseModel):
    machine: Machine
    gpu: str | None
    """The UUID of this rank's GPU."""
    config: dict[str, Any]


def check_cluster(control: ControlPlane, config: Config, *, trains: bool) -> None:
    if control.size == 1:
        return
    with activity.phase("checking the cluster"):
        values = plain_config(config)
        if file := config.distributed.deepspeed_config:
            values["DeepSpeed's config"] = read_deepspeed_json(file)
        if is_url(config.output_dir):  # a folder's mount point may differ between hosts, but a URL may not
            values["output_dir as a URL"] = values["output_dir"]
        own = Facts(machine=describe_machine(), gpu=uuid_of(control.device), config=flatten(values))
        messages = control.gather(own.model_dump_json().encode())
        control.on_rank0(
            lambda: check_facts(control.members, list(map(Facts.model_validate_json, messages)), config, trains=trains)
        )


def check_facts(members: Sequence[Member], facts: Sequence[Facts], config: Config, *, trains: bool) -> None:
    if trains:
        kinds = ["a GPU" if own.gpu else "no GPU" for own in facts]
        require_agreement(members, kinds, "The devices", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES there.")
        if config.train.stochastic_rounding:  # random numbers differ between GPU models, so the replicas would diverge
            remedy = "train.stochastic_rounding needs GPUs of one model."
            require_agreement(members, [member.device for member in members], "The GPUs", remedy)
        for gpu, sharing in _grouped(members, [own.gpu for own in facts]).items():
            if gpu and len(sharing) > 1:
                remedy = "Start one rank for each GPU, and let every rank of a host see all its GPUs."
                ranks = [member.rank for member in sharing]
                raise ClusterError(f"The GPU {gpu} is taken by {name_ranks(sharing)}.", remedy, ranks)
    libraries = {name for own in facts for name in own.machine.versions}
    unused = {"deepspeed"} if not config.distributed.strategy.startswith("zero") else set()
    for name in sorted(libraries - unused - (set() if trains else {"nccl"})):
        versions = [own.machine.versions.get(name, "none") for own in facts]
        require_agreement(members, versions, f"The versions of {name}", "Install the same on every host.")
    for key in sorted({key for own in facts for key in own.config}):
        if key not in _MAY_DIFFER and not key.endswith((".path", ".mask")) and ".text_encoders." not in key:
            values = [str(own.config.get(key)) for own in facts]
            require_agreement(members, values, f"The values of {key}", "Give every host the same config and command.")

    found: dict[str, list[Member]] = {}
    for member, own in zip(members, facts, strict=True):
        for hazard in hazards_of(own.machine) if trains else ():
            found.setdefault(str(hazard), []).append(member)
    for warning, affected in found.items():
        log.warning("For %s: %s", name_ranks(affected), warning)


def require_agreement(members: Sequence[Member], values: Sequence[str], what: str, remedy: str) -> None:
    """Raise if the values differ, blaming the ranks outside the largest group. Rank 0's group wins a tie."""
    groups = _grouped(members, values)
    if len(groups) > 1:
        usual = max(groups.values(), key=len)
        sides = " but ".join(f"{value} for {name_ranks(group)}" for value, group in list(groups.items())[:4])
        raise ClusterError(f"{what} differ: {sides}.", remedy, [m.rank for m in members if m not in usual])


def _grouped(members: Sequence[Member], values: Sequence[Hashable]) -> dict[Hashable, list[Member]]:
    groups: dict[Hashable, list[Member]] = {}
    for member, value in zip(members, values, strict=True):
        groups.setdefault(value, []).append(member)
    return groups
