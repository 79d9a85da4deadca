"""report.html in a real browser, the trackers, and the model card."""

import gzip
import json
import re
import shutil
from typing import get_args

import jinja2
import numpy as np
import pytest
import torch
from accelerate.tracking import LOGGER_TYPE_TO_CLASS
from huggingface_hub import ModelCard, constants
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import trainer
from tests.hub import Hub
from tests.processes import run_ranks, steadytune
from tests.projects import metrics, pixels, sets
from trainer.config.schema.outputs import TrackerName
from trainer.families import open_family
from trainer.report import charts
from trainer.report.history import HardestSamples

HOSTILE = '</td><script>document.title=1</script><img src=x onerror="alert(1)"> {{ 7 * 7 }} &amp;'
CALLBACKS = ("validation={split: 0.01, levels: 1, every: 2}", "sample={prompts: [a dog], steps: 1, every: 2}")


def test_the_report_shows_the_run_loads_nothing_and_keeps_text_as_text(project, browser_page):
    for file in project.photos.rglob("*.txt"):
        file.write_text(HOSTILE)
    (project.photos / "<b>broken&.png").write_text("no image")
    settings = (*CALLBACKS, "train.steps=4", f"sample.prompts=[{json.dumps(HOSTILE)}, a cat]", "export.title=<i>mine")
    run_ranks(project.file, *sets(*settings), ranks=2, fault="raise_in_training:1:3", status=1)
    assert "Step 0" in (project.output / "report.html").read_text()  # it was written during the run
    project.train(*settings)

    requests, alone = [], shutil.move(project.output / "report.html", project.folder)
    browser_page.on("request", lambda request: requests.append(request.url))
    browser_page.goto(f"file://{alone}")

    def texts(selector):
        return [" ".join(text.split()) for text in browser_page.locator(selector).all_text_contents()]

    assert requests == [f"file://{alone}"] and browser_page.title() == "<i>mine" and not texts("script")
    for title, file in (("Loss", "metrics.jsonl"), ("Validation loss", "validation.jsonl")):
        expected = [f"step {line['step']}: {line['loss']:.5g}" for line in metrics(project.output, file)]
        assert texts(f"svg[aria-label='{title}'] circle") == expected
    assert texts("#samples thead th") == ["Step 0", "Step 2", "Step 4"]
    assert texts("#samples tbody th span") == [HOSTILE, "a cat"]
    assert set(texts("#hardest span")) == {HOSTILE}
    widths = browser_page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 6 + len(texts("#hardest span")) and all(widths)
    links = browser_page.evaluate("[...document.links].map(link => decodeURI(link.getAttribute('href')))")
    assert len(links) == 6 and all((project.output / link).exists() for link in links)
    assert texts("#skipped td")[0].endswith("/<b>broken&.png") and len(texts("#held-out li")) == 1
    assert sorted(map(int, texts("#buckets .figure"))) == [1, 5, 5]
    assert {"Training", "Sampling", "Validating"} <= set(texts("#time td"))
    started, incident, resumed = texts("#events td:last-child")
    assert (started, resumed) == ("Started on 2 ranks, with ddp.", "Resumed from step 2 on 1 rank, with ddp.")
    assert "Rank 1" in incident and "planted" in incident
    assert browser_page.text_content("#config") == (project.output / "config.yaml").read_text()
    browser_page.set_viewport_size({"width": 375, "height": 700})
    assert browser_page.evaluate("document.documentElement.scrollWidth") == 375


def test_clips_play_in_the_report_and_reach_the_tracker(family_project, browser_page):
    samples = ("sample.prompts=[a dog]", "sample.steps=1", "sample.every=1", "report.trackers=[tensorboard]")
    output = family_project("wan21").train(*samples, "train.steps=1")
    browser_page.goto(f"file://{output}/report.html")
    play = "async clip => (await clip.play(), [clip.videoWidth, clip.duration, clip.poster.slice(0, 10)])"
    assert [clip.evaluate(play) for clip in browser_page.locator("#samples video").all()] == [
        [32, 9 / 8, "data:image"]
    ] * 2
    assert "32 \N{MULTIPLICATION SIGN} 32, 9 frames" in browser_page.text_content("#buckets")
    assert b"samples/0001" in next(output.glob("tensorboard/events*")).read_bytes()


def test_the_image_with_the_highest_loss_is_found_on_any_rank(project):
    for file in project.photos.rglob("*.png"):
        image = Image.open(file)
        image.putalpha(25 if file.name != "05.png" else 255)
        image.save(file)
    for file in project.photos.rglob("*.jpg"):
        file.unlink()
    three_epochs = ("train.steps=3", "train.batch_size=1", "train.global_batch_size=5", "train.log_every=2")
    run_ranks(project.file, *sets("data.sources.0.mask=alpha", "timesteps.range=[0.5, 0.54]", *three_epochs), ranks=2)
    ranked = re.findall(
        r"<b>([\d.]+) .*?seen (\d+) .*?/(\d+\.png)<", (project.output / "report.html").read_text(), re.S
    )
    assert [name for ratio, _, name in ranked if float(ratio) > 1] == ["05.png"] == [ranked[0][2]]
    assert [seen for _, seen, _ in ranked] == ["3"] * 5


def test_a_loss_counts_against_the_usual_at_its_timestep():
    hardest = HardestSamples(4)
    for _ in range(50):
        hardest.add(np.arange(4), np.array([1.0, 1.0, 0.01, 0.03]), np.array([0.1, 0.1, 0.9, 0.9]))
    hardest.add(np.arange(2), np.array([np.nan, 0]), np.zeros(2))
    assert hardest.worst(2)[0] == (3, pytest.approx(1.5), 50)


@given(st.lists(st.none() | st.floats(0, 1e6, width=32), max_size=300))
def test_every_point_lies_inside_its_chart(values):
    lines = [{"step": step, "loss": value} for step, value in enumerate(values, 1)]
    chart = charts.chart_of("Loss", {"": charts.series_of(lines, "loss")}, len(values))
    assert bool(chart) == any(value is not None for value in values)
    if chart:
        assert all(0 <= x <= charts.WIDTH and 0 <= y <= charts.HEIGHT for x, y, _ in chart.curves[0].points)
        assert 2 <= len(chart.y_ticks) == len({label for _, label in chart.y_ticks}) <= 7


def test_without_the_page_no_sample_is_ranked(family_project, monkeypatch):
    monkeypatch.delattr(HardestSamples, "add")
    output = family_project("sd1").train("train.steps=1", "report.html=false")
    assert len(metrics(output)) == 1 and not (output / "report.html").exists()


def test_a_report_that_fails_does_not_end_the_run(family_project, seams, caplog):
    def fail_on_the_page(render, template, *args, **kwargs):
        return 1 / 0 if "<html" in (text := render(template, *args, **kwargs)) else text

    seams.wrap(jinja2.Template, "render", fail_on_the_page)
    assert (family_project("sd1").train("train.steps=1") / "export/README.md").exists()
    assert "report.html cannot be written" in caplog.text


def test_tensorboard_and_wandb_get_each_step_once_across_a_resume(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = (*CALLBACKS, "train.steps=3", "report.trackers=[tensorboard, wandb]", "distributed.strategy=fsdp2")
    project.set("train.global_batch_size=2")
    home = {f"WANDB_{use}_DIR": str(project.folder / "wandb") for use in ("CACHE", "CONFIG", "DATA")}
    for _ in range(2):
        shutil.rmtree(project.output / "checkpoints/step-3", ignore_errors=True)
        steadytune("run", "--config", project.file, *sets(*settings, "storage_options.secret=hunter2"), env=home)

    board = EventAccumulator(str(project.output / "tensorboard")).Reload()
    for tag, file in (("loss", "metrics.jsonl"), ("validation_loss", "validation.jsonl")):
        expected = [(line["step"], pytest.approx(line["loss"])) for line in metrics(project.output, file)]
        assert [(event.step, event.value) for event in board.Scalars(tag)] == expected
    assert [event.step for event in board.Images("samples/0001")] == [0, 2, 3]

    first, second = sorted(project.output.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name  # the run's id
    assert all(repr(line["loss"]).encode() in first.read_bytes() for line in metrics(project.output))
    assert not any(b"hunter2" in file.read_bytes() for file in project.output.rglob("*") if file.is_file())
    (image,) = second.parent.rglob("*.png")
    assert pixels(image).equal(pixels(project.output / "samples/step-3/0001-a-dog-0.png"))


@pytest.mark.exhaustive
def test_mlflow_gets_one_run_with_its_config_metrics_and_samples_across_a_resume(project):
    from mlflow import MlflowClient

    settings = (*CALLBACKS, "report.trackers=[mlflow]", "storage_options.secret=hunter2", "captions.replace={'[a]': b}")
    store = {"MLFLOW_TRACKING_URI": (project.folder / "mlruns").as_uri()}
    for steps in (2, 3):
        job = steadytune("run", "--config", project.file, *sets(*settings, f"train.steps={steps}"), env=store)
        assert "cannot be written" not in job.log
    client = MlflowClient(store["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs([client.get_experiment_by_name("steadytune").experiment_id])
    assert (run.info.run_name, run.data.params["lora.rank"]) == ("out", "8") and "hunter2" not in str(run.data.params)
    for key in ("loss", "tflops"):
        history = [(metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key)]
        assert history == [(line["step"], line[key]) for line in metrics(project.output)]
    assert [file.path for file in client.list_artifacts(run.info.run_id, "samples/step-3")] == [
        "samples/step-3/0001.png"
    ]


def test_every_tracker_of_accelerate_can_be_named_and_a_missing_one_is_refused(project):
    assert set(get_args(TrackerName)) == set(LOGGER_TYPE_TO_CLASS)
    with pytest.raises(trainer.UsageError, match=r"Run `pip install aim`\."):
        project.train("report.trackers=[aim]")


def test_the_chosen_steps_are_profiled(project):
    (file,) = project.train("train.steps=4", "train.global_batch_size=2", "report.profile=[2, 3]").glob("profile/*")
    names = {event.get("name", "") for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
    assert file.name == "steps-2-3-rank-0.json.gz" and "aten::_fused_adamw_" in names


@pytest.mark.parametrize(("name", "method"), [("sd1", "full"), ("flux1-dev", "lora")])
def test_the_flops_of_an_image_are_those_that_torch_counts(family_project, passes, name, method):
    project = family_project(name)
    (line,) = metrics(
        project.train("train.steps=1", f"method={method}", "data.max_aspect_ratio=1", "cache.name=square")
    )
    (denoiser, batch), family = passes[0], open_family(project.config())
    # torch has no formula for the CPU's fused attention, nor for the in-place product of our LoRA layers.
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter, sdpa_kernel(SDPBackend.MATH):
        family.denoise({family.denoiser: denoiser}, batch.noisy, batch.timesteps, batch.inputs).sum().backward()
    expected = counter.get_total_flops() / len(batch.noisy)
    assert line["tflops"] * 1e12 / line["images_per_second"] == pytest.approx(expected, rel=0.01)


def test_the_export_has_a_card_that_works_and_goes_to_the_hub_only_when_asked(project, monkeypatch):
    settings = (
        "train.steps=1",
        "train.global_batch_size=2",
        "export.every=1",
        "model.prediction_type=v_prediction",
        "model.zero_terminal_snr=true",
        f"captions.trigger={json.dumps(HOSTILE[:20])}",
        "export.title='a: [b](c)'",
    )
    with Hub(dict.fromkeys(["me/mine", "me/public"], project.photos), project.folder) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        with pytest.raises(trainer.UsageError, match="hf auth login"):
            project.train(*settings, "export.push_to=gated/mine")
        assert not project.output.exists()
        text = (project.train(*settings) / "export/README.md").read_text()
        assert not hub.created
        with pytest.raises(trainer.UsageError, match="exists already, and is public"):
            project.train(*settings, "export.push_to=me/public")
        project.train(*settings, "export.push_to=me/mine")
    assert [(asked["name"], asked["visibility"]) for asked in hub.created] == [
        ("public", "private"),
        ("mine", "private"),
    ]
    assert hub.uploaded == {file.name: file.read_bytes() for file in project.output.glob("export/*.*")}

    card = ModelCard(text)
    assert card.data.instance_prompt == HOSTILE[:20] and "lora" in card.data.tags and not card.data.base_model
    assert (
        "<script" not in card.text.replace("\\<", "") and r"# a: \[b\](c)" in text and str(project.folder) not in text
    )
    monkeypatch.chdir(project.output / "export")
    (project.output / "export" / project.model.name).symlink_to(project.model)
    exec(text.split("```python")[1].split("```")[0], found := {})
    assert found["pipeline"].get_active_adapters()
    scheduler = found["pipeline"].scheduler.config
    assert (scheduler.prediction_type, scheduler.rescale_betas_zero_snr) == ("v_prediction", True)


@pytest.mark.exhaustive
def test_a_run_in_a_bucket_keeps_its_best_step_its_samples_and_its_report_there(family_project, bucket):
    project = family_project("sd1")
    settings = (
        *CALLBACKS,
        "checkpoint={every: 3, keep: 1}",
        "export.every=2",
        f"output_dir={bucket.url}/out",
        bucket.access(),
    )
    for steps in (2, 4):
        trainer.train(project.config(*settings, f"train.steps={steps}"))
    output = bucket.download("out", project.folder / "copy")
    lines = metrics(output, "validation.jsonl")
    best = min(lines[1:], key=lambda line: line["loss"])["step"]
    assert [line["step"] for line in lines] == [0, 2, 4]
    assert {folder.name for folder in output.glob("checkpoints/*")} >= {f"step-{best}", "step-4"}
    assert sorted(folder.name for folder in output.glob("export/step-*")) == ["step-2", "step-4"]
    report = (output / "report.html").read_text()
    assert report.count('alt="Step ') == 3 and "Resumed from step 2" in report
    assert bucket.server.options()["endpoint_url"] not in report


def test_the_smoothed_curve_falls_where_a_noisy_loss_does():
    series = [(10 * number, 1 - number / 100 + 0.2 * (-1) ** number) for number in range(1, 31)]
    (curve,) = charts.chart_of("Loss", {"": series}, 300, smooth=True).curves
    heights = [y for _, y in curve.trend[3:-3]]  # y grows downwards
    assert len(heights) == 24 and heights == sorted(heights) and heights[0] < heights[-1]
