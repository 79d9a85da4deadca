"""Each rank reads, writes and receives only its share of a checkpoint."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from tests.processes import run_ranks, started_ranks
from tests.projects import Project, assert_same_training, flip_byte, rarely, saved_steps, sets
from trainer.checkpoint.tensor_files import FILE_BYTES, in_rounds, split_into_files
from trainer.parallel.shards import TensorLayout, TensorShard


@pytest.fixture(scope="module")
def project(tmp_path_factory, model, photos):
    """With three steps of one process, to resume from and to compare with."""
    project = Project(tmp_path_factory.mktemp("sharded"), model, photos)
    project.set("method=full", "train.steps=3", "train.batch_size=1", "train.global_batch_size=4", "ema.decay=0.9")
    project.set("checkpoint.every=1", "optimizer.eps=1e-4", "report.html=false").train()
    return project


def stopped_at(step, project, folder):
    return shutil.copytree(project.output, folder / "out", ignore=shutil.ignore_patterns(f"step-[{step + 1}-9]"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("distributed", "most_received"),
    [
        ("{strategy: fsdp2}", 1),
        ("{strategy: fsdp2, shard_size: 2}", 2),  # each rank holds a half
        ("{strategy: zero2}", 3.5),  # ZeRO takes an empty step, to create its state
        ("{strategy: zero3}", 3.5),
    ],
)
def test_no_rank_of_four_moves_more_than_one_and_a_half_shares(project, tmp_path, distributed, most_received):
    output = stopped_at(2, project, tmp_path)
    share = sum(file.stat().st_size for file in output.glob("checkpoints/step-2/*")) / 4
    settings = sets(f"output_dir={output}", f"distributed={distributed}", "distributed.probe=false")
    fault = " ".join(f"report_checkpoint_bytes:{rank}:0" for rank in range(4))
    with started_ranks(project.file, *settings, ranks=4, fault=fault) as jobs:
        moved = [json.loads(re.findall("^moved (.*)", job.finish().log, re.MULTILINE)[-1]) for job in jobs]
    for counts in moved:
        assert 0.5 < counts["read"] / share < 1.5 and 0.5 < counts["written"] / share < 1.5
        assert 0 < counts["received in saving"] / share < 1.5
        assert 0 < counts["received in loading"] / share < most_received
    assert_same_training(output, project.output, 3)
    files = [sorted(file.name for file in run.glob("checkpoints/step-3/*")) for run in (output, project.output)]
    assert files[0] == files[1]


@pytest.mark.parametrize("strategy", ["fsdp2", rarely("zero1"), rarely("zero3")])
def test_damage_that_one_rank_finds_late_takes_all_back_to_the_checkpoint_before(project, tmp_path, strategy):
    output = stopped_at(2, project, tmp_path)
    flip_byte(damaged := max(output.glob("checkpoints/step-2/optimizer-*")))
    settings = sets(f"output_dir={output}", f"distributed.strategy={strategy}")
    job = run_ranks(project.file, *settings, "--json", ranks=2)
    assert f"{damaged} fails its checksum" in job.log
    assert job.result["resumed_from"] == 1
    assert_same_training(output, project.output, 3)


def test_a_file_that_only_one_host_cannot_read_is_not_taken_for_damage(project, tmp_path):
    output = stopped_at(2, project, tmp_path)
    job = run_ranks(project.file, *sets(f"output_dir={output}"), ranks=2, fault="stale_mount:1:0", status=1)
    assert re.search(r"Rank 1 on \S+ found .* but rank 0 finds it intact", job.log)
    assert saved_steps(output) == [1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_every_tensor_is_in_one_file_and_every_file_has_one_rank(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 10 ** random.integers(2, 8), size=random.integers(1, 2000)).tolist()
    shards = {
        str(n): TensorShard(TensorLayout(torch.Size([length]), torch.float32), None) for n, length in enumerate(lengths)
    }
    files = split_into_files("optimizer", shards)
    assert [name for file in files.values() for name in file] == list(shards)
    assert max(sum(s.layout.nbytes for s in file.values()) for file in files.values()) <= FILE_BYTES + 4 * max(lengths)

    ranks = sorted(random.choice(64, size=random.integers(1, 20), replace=False).tolist())
    rounds = in_rounds("optimizer", list(files), ranks)
    assert sorted(name for files_by_rank in rounds for name in files_by_rank.values()) == list(files)
    turns = Counter(rank for files_by_rank in rounds for rank in files_by_rank)
    assert set(turns) <= set(ranks) and max(turns.values()) - min(turns[rank] for rank in ranks) <= 1
