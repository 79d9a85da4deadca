"""Checks that all ranks have matching GPUs, libraries and configs, so that a misconfigured cluster fails in seconds."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any

from pydantic import BaseModel

from trainer.base import activity
from trainer.base.devices import uuid_of
from trainer.cluster.control_plane import ControlPlane
from trainer.cluster.deepspeed_json import read_deepspeed_json
from trainer.cluster.incident import ClusterError, name_ranks
from trainer.cluster.rendezvous import Member
from trainer.config import Config, flatten, plain_config
from trainer.diagnosis.machine import Machine, describe_machine, hazards_of
from trainer.storage import is_url

log = logging.getLogger(__name__)

_HOST_KEYS = ("output_dir", "cache.mirror", "cache.mirror_gb", "model.base", "model.vae")
_VALUES_NAMED = 4


class RankFacts(BaseModel):
    """What one rank tells rank 0 about itself."""

    machine: Machine
    gpu: str | None
    """The UUID of the rank's GPU."""
    config: dict[str, Any]
    """The rank's settings, by their dotted keys."""


def check_cluster(control: ControlPlane, config: Config, *, trains: bool) -> None:
    """Have rank 0 compare the facts of all ranks. Every rank calls this. The GPUs matter only if the job `trains`."""
    if control.size == 1:
        return
    with activity.phase("checking the cluster"):
        settings = plain_config(config)
        if file := config.distributed.deepspeed_config:
            settings["DeepSpeed's config"] = read_deepspeed_json(file)
        if is_url(config.output_dir):  # a folder's mount point may differ between hosts, but a URL may not
            settings["output_dir as a URL"] = settings["output_dir"]
        my_facts = RankFacts(machine=describe_machine(), gpu=uuid_of(control.device), config=flatten(settings))
        messages = control.gather(my_facts.model_dump_json().encode())

        def compare() -> None:
            all_facts = [RankFacts.model_validate_json(message) for message in messages]
            check_facts(control.members, all_facts, config, trains=trains)

        control.on_rank0(compare)


def check_facts(members: Sequence[Member], all_facts: Sequence[RankFacts], config: Config, *, trains: bool) -> None:
    """Raise a `ClusterError` for the first difference between the ranks that matters, and warn of known hazards."""
    if trains:
        _check_gpus(members, all_facts, config)
    _check_versions(members, all_facts, config, trains=trains)
    _check_settings(members, all_facts)
    if trains:
        _warn_of_hazards(members, all_facts)


def require_agreement(members: Sequence[Member], values: Sequence[str], what: str, remedy: str) -> None:
    """Raise if the ranks' values differ, blaming the ranks outside the largest group. Rank 0's group wins a tie."""
    groups = _group_by_value(members, values)
    if len(groups) > 1:
        majority = max(groups.values(), key=len)
        outliers = [member.rank for member in members if member not in majority]
        sides = [f"{value} for {name_ranks(group)}" for value, group in groups.items()]
        raise ClusterError(f"{what} differ: {' but '.join(sides[:_VALUES_NAMED])}.", remedy, outliers)


def _check_gpus(members: Sequence[Member], all_facts: Sequence[RankFacts], config: Config) -> None:
    gpus = [facts.gpu for facts in all_facts]
    devices = ["a GPU" if gpu else "no GPU" for gpu in gpus]
    require_agreement(members, devices, "The devices", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES there.")

    if config.train.stochastic_rounding:  # random numbers differ between GPU models, so the replicas would diverge
        gpu_models = [member.device for member in members]
        require_agreement(members, gpu_models, "The GPUs", "train.stochastic_rounding needs GPUs of one model.")

    for gpu, users in _group_by_value(members, gpus).items():
        if gpu and len(users) > 1:
            remedy = "Start one rank for each GPU, and let every rank of a host see all its GPUs."
            ranks = [member.rank for member in users]
            raise ClusterError(f"The GPU {gpu} is taken by {name_ranks(users)}.", remedy, ranks)


def _check_versions(members: Sequence[Member], all_facts: Sequence[RankFacts], config: Config, *, trains: bool) -> None:
    libraries = {library for facts in all_facts for library in facts.machine.versions}
    if not config.distributed.strategy.startswith("zero"):
        libraries.discard("deepspeed")
    if not trains:
        libraries.discard("nccl")
    for library in sorted(libraries):
        versions = [facts.machine.versions.get(library, "none") for facts in all_facts]
        require_agreement(members, versions, f"The versions of {library}", "Install the same on every host.")


def _check_settings(members: Sequence[Member], all_facts: Sequence[RankFacts]) -> None:
    keys = {key for facts in all_facts for key in facts.config}
    for key in sorted(keys):
        if not _may_differ_between_hosts(key):
            values = [str(facts.config.get(key)) for facts in all_facts]
            require_agreement(members, values, f"The values of {key}", "Give every host the same config and command.")


def _may_differ_between_hosts(key: str) -> bool:
    """Whether the key is about a host's own disk, such as the path of the model."""
    return key in _HOST_KEYS or key.endswith((".path", ".mask")) or ".text_encoders." in key


def _warn_of_hazards(members: Sequence[Member], all_facts: Sequence[RankFacts]) -> None:
    members_by_warning: dict[str, list[Member]] = {}
    for member, facts in zip(members, all_facts, strict=True):
        for hazard in hazards_of(facts.machine):
            members_by_warning.setdefault(str(hazard), []).append(member)
    for warning, affected in members_by_warning.items():
        log.warning("For %s: %s", name_ranks(affected), warning)


def _group_by_value(members: Sequence[Member], values: Sequence[Hashable]) -> dict[Hashable, list[Member]]:
    groups: dict[Hashable, list[Member]] = {}
    for member, value in zip(members, values, strict=True):
        groups.setdefault(value, []).append(member)
    return groups
