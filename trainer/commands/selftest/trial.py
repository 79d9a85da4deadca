"""Carrying out one check, in the process that was started for it."""

from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

import torch

import trainer
from trainer.base.devices import CPU, accelerator_count, has_bf16, is_accelerator, name_of
from trainer.base.errors import UsageError
from trainer.cluster.device import claim_device, precision_on
from trainer.cluster.launcher import LauncherChoices
from trainer.cluster.topology import Topology
from trainer.commands.selftest import runs
from trainer.commands.selftest.checks import DEVICE, REFERENCE, Check, Outcome
from trainer.commands.selftest.timing import speedup
from trainer.config import Config
from trainer.diagnosis.gpus import why_none_is_seen
from trainer.families import open_family
from trainer.families.inputs import DTYPES
from trainer.model.kernels import check_kernels, check_sharded_quantisation, has_attention_kernel


def make_references(folder: Path, checks: Collection[Check]) -> Outcome:
    runs.write_inputs(folder)
    for model, method in sorted({(model, c.method) for c in checks if c != REFERENCE for model in c.models}):
        trainer.train(_reference(folder, model, method))
    return Outcome("passed", "the runs that the others are compared with")


def carry_out(check: Check, folder: Path) -> Outcome:
    topology, use_cpu = Topology.from_environment(), LauncherChoices.from_environment().use_cpu
    if check == DEVICE and (use_cpu or not accelerator_count()):
        problem = None if use_cpu else why_none_is_seen()
        return Outcome("failed", problem) if problem else Outcome("skipped", "there is no GPU, so the rest use the CPU")
    device = CPU if use_cpu else claim_device(topology, may_use_cpu=False)
    settings = {"cache.path": None} if check == DEVICE else check.settings  # so that it runs the encoders too
    configs = [runs.config_for(folder, check.name, model, check.method, settings) for model in check.models]
    if reason := _why_skipped(configs[0], device):
        return Outcome("skipped", reason)

    for config in configs:
        trainer.train(config)
    if topology.rank:  # only rank 0 has the results
        return Outcome("passed", "")
    references = (_reference(folder, model, check.method) for model in check.models)
    loss, gradients = torch.tensor(list(map(runs.errors, configs, references))).amax(0).tolist()
    detail = f"loss off by {loss:.1e}, gradients by {gradients:.1e}"
    if not (loss <= check.tolerance and gradients <= check.tolerance):
        return Outcome("failed", f"{detail}, and {check.tolerance:.0e} is allowed")
    if check.resumes:
        is_exact = all(map(runs.resumes_exactly, configs))
        return Outcome("passed", "bit-identical") if is_exact else Outcome("failed", "the resumed run differs")
    return Outcome("passed", detail, _speedup(check, configs[-1], device) if check.is_timed else None)


def _reference(folder: Path, model: str, method: str) -> Config:
    return runs.config_for(folder, f"{REFERENCE.name}-{method}", model, method, {})


def _why_skipped(config: Config, device: torch.device) -> str | None:
    train = config.train
    try:
        check_kernels(train, open_family(config), device)
        check_sharded_quantisation(config)
    except UsageError as error:
        return str(error)
    if config.distributed.strategy.startswith("zero") and not find_spec("deepspeed"):
        return "deepspeed is not installed"
    if train.precision == "bf16" and is_accelerator(device) and not has_bf16(device):
        return f"{name_of(device)} has no bf16"
    dtype = DTYPES[precision_on(train, device)]
    if train.attention != "auto" and not has_attention_kernel(train.attention, dtype, device):
        return f"torch has no such kernel for {name_of(device)}"
    return None


def _speedup(check: Check, config: Config, device: torch.device) -> float:
    """Against the device's defaults, with nothing else changed."""
    *_, (key, value) = check.settings.items()
    plain = type(config.train)(compile=False)
    return speedup(plain.model_copy(update={key.removeprefix("train."): value}), plain, device)
