"""The number of ranks changes speed alone, and no rank waits for ever."""

import pytest
from safetensors.torch import load_file

from tests.processes import run_ranks, started_ranks
from tests.projects import assert_identical_runs, distance, metrics, saved, sets


def starting_weights(project, method):
    if method == "full":
        base = load_file(project.model / "unet/diffusion_pytorch_model.safetensors")
        return {f"unet.{name}": tensor for name, tensor in base.items()}
    return saved(project.train("optimizer.lr=1e-30", "train.steps=1", "train.global_batch_size=2", into="untrained"), 1)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_one_two_and_three_ranks_end_with_the_same_weights(project, method):
    # Four micro-batches a step and seven an epoch: they neither divide by three ranks nor end with an epoch.
    settings = (f"method={method}", "train.max_grad_norm=0.001")
    alone = project.train(*settings)
    change = distance(saved(alone, 6), starting_weights(project, method))
    assert min(line["grad_norm"] for line in metrics(alone)) > 0.001, "clipping should be at work"

    for ranks in (2, 3):
        output = project.folder / f"ranks-{ranks}"
        own_cache = sets(*settings, f"output_dir={output}", "cache.path=")
        job = run_ranks(project.file, *own_cache, "--json", ranks=ranks)
        assert f"{ranks} ranks on 1 host" in job.log
        assert "strategy ddp" in job.log
        assert (job.result["preprocess"]["images_encoded"], job.result["preprocess"]["captions_encoded"]) == (11, 5)
        assert len(list(output.glob("cache/shards/*/*"))) == 2 * ranks, "each rank encodes images and captions"
        assert distance(saved(output, 6), saved(alone, 6)) < 1e-3 * change
        assert [line["lr"] for line in metrics(output)] == [line["lr"] for line in metrics(alone)]
        assert [line["loss"] for line in metrics(output)] == pytest.approx([m["loss"] for m in metrics(alone)], 1e-4)


def test_cold_and_warm_cache_give_identical_weights(project):
    project.set("train.steps=2")  # more than an epoch
    run_ranks(project.file)
    assert project.encodes() == (0, 0)
    assert_identical_runs(project.output, project.train(into="warm"), 2)


def test_a_mistake_that_rank_0_finds_ends_every_rank_with_status_2(project):
    with started_ranks(project.file, *sets("data.sources.0.path=nowhere"), ranks=2) as ranks:
        for rank in ranks:
            assert "nowhere does not exist" in rank.finish(status=2).log
