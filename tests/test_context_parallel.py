"""Ranks that share each sample."""

import json
import re

import pytest

import trainer
from tests.processes import run_ranks, started_ranks, train_in_turn
from tests.projects import assert_same_sample, assert_same_training, metrics, rarely, resumed_copy, sets
from trainer.cluster.launcher import LauncherChoices
from trainer.config.schema import DistributedConfig
from trainer.families import open_family
from trainer.model.compile import should_compile
from trainer.parallel.mesh import Mesh

SHORT = ("train.steps=2", "checkpoint.every=1", "optimizer.eps=1e-4", "optimizer.warmup_steps=0")
EVALUATED = ("validation={split: 0.1, levels: 1}", "sample.every=2", "sample.steps=4", "sample.prompts=[a]")
SHARED = "distributed.context_parallel=2"


def odd(name):
    """Square buckets of 25 tokens a frame, and captions of 9 tokens."""
    sizes = ("data.resolution=48",) if name.startswith("wan5b") else ("data.resolution=40", "data.bucket_step=8")
    text = () if name == "wan21-i2v" else ("model.max_tokens=9",)
    sample = ("sample.height=48", "sample.width=48") if name.startswith("wan") else ()
    return (*SHORT, *EVALUATED, *sizes, *text, *sample, "cache.name=odd")


def assert_same_results(shared, alone):
    assert_same_training(shared, alone, 2)
    ours, theirs = (metrics(run, "validation.jsonl")[-1]["loss"] for run in (shared, alone))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert_same_sample(*(next(run.glob("samples/step-2/*")) for run in (shared, alone)))


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, ["wan22-low lora ddp 1", "flux1-dev full fsdp2 0", "qwen-image lora fsdp2 1"]),
        rarely(2, ["wan21-i2v full fsdp2 1", "wan5b-i2v lora ddp 0", "flux2-dev lora ddp 1", "qwen-image full ddp 0"]),
        rarely(2, ["kontext lora ddp 1", "klein-edit full fsdp2 1", "qwen-edit-2511 lora ddp 1"]),
        rarely(4, ["wan21 full ddp 0", "wan21 lora fsdp2 1", "flux1-dev lora ddp 1", "qwen-image full fsdp2 0"]),
    ],
    ids=["2", "2 others", "2 editors", "2 x 2"],
)
def test_shared_samples_end_with_one_processs_weights_norms_and_samples(family_project, ranks, cases):
    projects = []
    jobs = []
    for name, method, strategy, checkpointing in map(str.split, cases):
        project = family_project(name).set(*odd(name), f"method={method}", f"train.global_batch_size={2 * ranks}")
        project.train(into="alone")
        sharing = (SHARED, f"distributed.strategy={strategy}", f"train.gradient_checkpointing={checkpointing}")
        projects.append(project)
        jobs.append((project.file, (*sharing, "checkpoint.every=2")))
    train_in_turn(jobs, ranks)
    for project in projects:
        assert_same_results(project.output, project.folder / "alone")


@pytest.mark.exhaustive
def test_a_checkpoint_moves_between_degrees(quick_project):
    project, settings = quick_project("wan21"), (*SHORT, "train.steps=3")
    alone = project.train(*settings)
    moved = resumed_copy(alone, 1)
    run_ranks(project.file, *sets(*settings, SHARED, "distributed.strategy=fsdp2", f"output_dir={moved}"), ranks=2)
    assert_same_training(moved, alone, 3)
    assert_same_training(project.train(*settings, into=resumed_copy(moved, 2).name), alone, 3)


def test_captions_of_many_lengths_are_not_compiled_when_shared(family_project):
    config, launcher = family_project("qwen-image").config, LauncherChoices.from_environment({})
    family = open_family(config())
    assert [should_compile(each, family, launcher, 10**6) for each in (config(), config(SHARED))] == [True, False]
    with pytest.raises(trainer.UsageError, match="anew for each length of caption"):
        should_compile(config(SHARED, "train.compile=true"), family, launcher, 1)


@pytest.mark.long
def test_shared_blocks_compile_before_the_first_step(family_project):
    project = family_project("wan21")
    settings = (*SHORT, "model.max_tokens=48", "cache.name=short", "train.gradient_checkpointing=true")
    alone, shared = project.train(*settings), project.folder / "shared"
    faults = " ".join(
        f"{fault}:{rank}:0" for fault in ("skip_code_generation", "forbid_recompiling") for rank in (0, 1)
    )
    run_ranks(
        project.file, *sets(*settings, SHARED, "train.compile=true", f"output_dir={shared}"), ranks=2, fault=faults
    )
    assert_same_training(shared, alone, 2)


@pytest.mark.parametrize("name", ["wan21", rarely("flux1-dev"), rarely("flux2-dev"), rarely("qwen-image")])
def test_each_rank_saves_little_over_half_the_activations(family_project, name):
    project = family_project(name)
    settings = (
        "train.steps=1",
        "train.global_batch_size=2",
        "data.resolution=96",
        "model.max_tokens=16",
        "cache.name=large",
    )

    def saved_bytes(ranks):
        own = sets(*settings, f"distributed.context_parallel={ranks}", f"output_dir={project.folder / str(ranks)}")
        faults = " ".join(f"report_activations:{rank}:0" for rank in range(ranks))
        with started_ranks(project.file, *own, ranks=ranks, fault=faults) as jobs:
            return [int(re.search(r"^activations (\d+)", job.finish().log, re.MULTILINE)[1]) for job in jobs]

    (whole,), parts = saved_bytes(1), saved_bytes(2)
    assert all(0.3 * whole < part <= 0.6 * whole for part in parts)


@pytest.mark.exhaustive
def test_a_rank_that_sticks_in_a_shared_sample_is_named(quick_project):
    project = quick_project("wan21")
    settings = sets(SHARED, "distributed.timeout=10", "distributed.heartbeat_timeout=4")
    run_ranks(project.file, *settings, ranks=2, fault="sleep_in_training:1:2", status=1)
    (culprit,) = json.loads((project.output / "incident.json").read_text())["culprits"]
    assert (culprit["rank"], culprit["step"]) == (1, 2)


def test_fsdp2_shards_over_the_context_ranks_too():
    def mesh(nodes, **keys):
        distributed = DistributedConfig(**keys)
        made = Mesh.for_training(distributed, nodes)
        return made.replicate, made.sharded_over(distributed), made.dp_size

    assert mesh([8, 8], context_parallel=4) == (4, 1, 4)
    assert mesh([8, 8], context_parallel=4, strategy="fsdp2") == (2, 8, 4)
    assert mesh([4, 4], context_parallel=8, strategy="fsdp2") == (1, 8, 1)
    assert mesh([8], context_parallel=2, strategy="fsdp2", shard_size=2) == (4, 2, 4)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("wan21", [SHARED], "does not divide the job's 1 rank"),
        ("wan21", [SHARED, "distributed.strategy=zero2"], "ddp or fsdp2, not zero2"),
        ("wan21", [SHARED, "distributed.shard_size=3"], "multiple of context_parallel"),
        ("wan21", [SHARED, "train.cuda_graphs=true"], "cuda_graphs"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(family_project, name, settings, words):
    with pytest.raises(trainer.UsageError, match=words):
        family_project(name).train(*settings)


@pytest.mark.parametrize(
    ("name", "degree", "words"),
    [
        ("wan21", 3, "2 attention heads. Choose from 1, 2"),
        ("sd3", 2, "sd3 cannot be split"),
        ("flux1-dev-controlnet", 2, "a ControlNet cannot be split"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_before_any_encoding(family_project, name, degree, words):
    with pytest.raises(trainer.UsageError, match=words):
        family_project(name).preprocess(f"distributed.context_parallel={degree}")
