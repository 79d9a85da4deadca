"""`steadytune selftest`, on the CPU and on the simulated device."""

import pytest

from tests import simulated
from tests.processes import BIN, Job, free_port, steadytune
from trainer.cli.machine import faster_settings
from trainer.cluster.topology import Topology
from trainer.commands.selftest.checks import CHECKS, REFERENCE, CheckOutcome
from trainer.commands.selftest.runner import _environment_for


def only(*names):
    return [word for name in names for word in ("--only", name)]


def results(job):
    return {check["name"]: check["result"] for check in job.result["checks"]}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "seconds", "detail"),
    [("wrong", 120, "gradients by"), ("hangs", 45, "it hung: no result after 45 s")],
)
def test_a_broken_kernel_fails_the_check_by_name(tmp_path, fault, seconds, detail):
    """Only the backward pass uses that kernel, so the loss is right."""
    env = simulated.environment(broken={"aten::native_layer_norm_backward": fault}) | {"TMPDIR": str(tmp_path)}
    job = steadytune("selftest", *only("device", "bf16"), "--timeout", seconds, "--json", env=env, status=1)
    assert results(job) == {"cpu": "passed", "device": "failed", "bf16": "skipped"}
    assert detail in job.result["checks"][1]["detail"]
    assert "| device              | failed  | " in job.log and "Failed: device" in job.log
    assert list(tmp_path.glob("steadytune-selftest-*/device.log"))
    job.assert_nothing_is_left()


@pytest.mark.exhaustive
def test_a_sound_device_passes_and_leaves_nothing(tmp_path):
    env = simulated.environment() | {"TMPDIR": str(tmp_path)}
    job = steadytune("selftest", *only("device", "cuda-graphs", "attention-cudnn", "zero2"), "--json", env=env)
    passed, skipped = ("cpu", "device", "cuda-graphs"), ("attention-cudnn", "zero2")
    assert results(job) == dict.fromkeys(passed, "passed") | dict.fromkeys(skipped, "skipped")
    assert not list(tmp_path.glob("steadytune-selftest-*"))


@pytest.mark.exhaustive
def test_under_a_launcher_the_ranks_try_a_strategy_together_and_print_once():
    launcher = [BIN / "torchrun", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    command = [*launcher, "--module", "trainer", "selftest", *only("fsdp2-quantise"), "--json"]
    with Job(command, env=simulated.environment()) as job:
        assert results(job.finish()) == {"cpu": "passed", "fsdp2-quantise": "passed"}
        assert job.log.count("No check failed.") == 1


def test_only_the_fastest_value_of_a_key_is_suggested_and_only_if_it_is_faster():
    speedups = {"attention-cudnn": 1.3, "attention-flash": 1.1, "compile": 1.2, "fp16": 1.01, "cuda-graphs": None}
    outcomes = {check: CheckOutcome("passed", "", speedups[check.name]) for check in CHECKS if check.name in speedups}
    assert faster_settings(outcomes) == ["train.attention=cudnn", "train.compile=true"]


def test_an_unknown_check_is_refused_with_the_names():
    assert (
        "There is no check `fsdp`. There are: cpu, device, bf16" in steadytune("selftest", *only("fsdp"), status=2).log
    )


def test_the_reference_sees_no_gpu():
    """torch's optimizers call into CUDA even for weights on the CPU."""
    own = _environment_for(REFERENCE, {"CUDA_VISIBLE_DEVICES": "2,3"}, Topology(1, 2, 1, "host"))
    assert own["CUDA_VISIBLE_DEVICES"] == ""
