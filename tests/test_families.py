"""What every family must do as its stock pipeline does."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from diffusers.training_utils import compute_density_for_timestep_sampling
from PIL import Image

import trainer
from tests.models import BUILDERS, EDITORS, VIDEO, denoiser_calls, denoiser_of, stock
from tests.projects import CAPTIONS, assert_same_training, photo, write_files
from tests.seams import noised
from trainer.cache.reader import CacheReader
from trainer.commands.plan import forecast
from trainer.commands.preview import write_preview
from trainer.config.schema import TimestepsConfig
from trainer.families import FAMILIES, open_family
from trainer.families.models.ddpm import DDPM
from trainer.families.noise import draw_times

every_model = pytest.mark.parametrize("name", BUILDERS)
LATENTS, TIMES = {"sample", "hidden_states", "x"}, {"timestep", "t"}
UNSHIFTED = TimestepsConfig(distribution="uniform", shift=1)


def unguided(name):
    return {"z-image": {"guidance_scale": 0}, "qwen-image": {"true_cfg_scale": 1}}.get(name, {"guidance_scale": 1})


def stacked(value):
    return torch.stack(value) if isinstance(value, list) else value


def test_every_family_has_a_model_here(family_project):
    """The unconditional one, which has neither prompts nor a VAE, has tests/test_ddpm.py."""
    assert {type(open_family(family_project(name).config())) for name in BUILDERS | EDITORS | VIDEO} == set(
        FAMILIES
    ) - {DDPM}


@pytest.mark.quick_cases(3)
@every_model
def test_the_denoisers_inputs_equal_the_pipelines(family_project, name):
    project, pipeline = family_project(name), stock(family_project(name).model)
    captions = {(24, 40): ["a cat", "a photo of a vase on a table, " * 3], (32, 32): ["a dog", "a cow"]}
    for (height, width), pair in captions.items():
        for number, caption in enumerate(text.strip() for text in pair):
            write_files(project.folder / "data", {f"{height}-{number}.txt": caption})
            photo(number, (width, height)).save(project.folder / f"data/{height}-{number}.png")
    settings = (f"data.sources.0.path={project.folder}/data", "cache.name=pairs", "train.global_batch_size=4")
    with denoiser_calls() as ours:
        project.train(*settings, "train.steps=1")

    assert len(ours) == 3, "the trial of the largest bucket, and a pass for each"
    for call in ours[1:]:
        (latent,), (time,) = LATENTS & set(call.inputs), TIMES & set(call.inputs)
        assert stacked(call.inputs[latent]).dtype == torch.float32
        assert call.inputs[time].dtype in (torch.float32, torch.int64)
        height, width = size = (32, 32) if stacked(call.inputs[latent])[0].numel() == 256 else (24, 40)
        mismatches = []
        for order in (1, -1):  # the batch is shuffled
            prompts = [caption.strip() for caption in captions[size][::order]]
            with denoiser_calls() as theirs:
                pipeline(prompt=prompts, height=height, width=width, num_inference_steps=1, **unguided(name))
            actual, expected = call.inputs, theirs[0].inputs
            assert stacked(actual.pop(latent)).shape == stacked(expected.pop(latent)).shape
            del actual[time], expected[time]
            try:
                torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
                break
            except AssertionError as mismatch:
                mismatches.append(mismatch)
        assert len(mismatches) < 2, mismatches


@every_model
def test_a_denoiser_that_returns_our_target_leads_the_pipeline_to_the_image(family_project, name, monkeypatch):
    project = family_project(name)
    project.preprocess()
    family, pipeline, sample = open_family(project.config()), stock(project.model), project.samples()["05.png"][1]
    clean, process = sample.inputs["latent"]["mean"][None], family.noise_process(UNSHIFTED)
    numbers = torch.arange(1.0, clean.numel() + 1).view_as(clean)

    def probe(time):
        """What `predict` makes of numbered latents and a time, and of an answer that is its own input."""
        seen = []

        def echo(*args, **kwargs):
            seen.extend(args[:2] or (kwargs["hidden_states"], kwargs["timestep"]))
            return (seen[0],)

        inputs = {
            "text": family.text.collate([sample.inputs["text"]]),
            "view": {"geometry": torch.tensor([sample.view.geometry])},
        }
        answer = family.denoise({family.denoiser: echo}, numbers, torch.tensor([time]), inputs)
        return stacked(seen[0]).long() - 1, seen[1].item(), answer / numbers

    (places, at_zero, sign), (_, at_one, _) = probe(0.0), probe(1.0)

    def oracle(*args, **kwargs):
        latents, time = (args[0], args[1]) if args else (kwargs["hidden_states"], kwargs["timestep"])
        noisy = torch.empty(clean.numel()).index_put((places,), stacked(latents)).view_as(clean)
        time = ((time - at_zero) / (at_one - at_zero)).view(1)
        quantile = time if process.prediction_type == "flow" else (time + 0.5) / 1000
        signal = noised(process, clean, 0 * clean, quantile).noisy
        noise = (noisy - signal) / noised(process, 0 * clean, 1 + 0 * clean, quantile).noisy
        answer = (noised(process, clean, noise, quantile).target * sign).flatten()[places]
        return (list(answer) if isinstance(latents, list) else answer,)

    decoded, decode = [], pipeline.vae.decode
    monkeypatch.setattr(denoiser_of(pipeline), "forward", oracle)
    monkeypatch.setattr(pipeline.vae, "decode", lambda z, **options: decoded.append(z) or decode(z, **options))
    view = sample.view
    pipeline(prompt="a", height=view.height, width=view.width, num_inference_steps=4, **unguided(name))

    write_preview(project.config(), str(project.folder / "preview"), None)
    lines = map(json.loads, (project.folder / "preview/samples.jsonl").read_text().splitlines())
    file = next(line["image"] for line in lines if line["source"].endswith("05.png"))
    pixels = pipeline.image_processor.preprocess(Image.open(project.folder / "preview" / file))
    posterior = pipeline.vae.encode(
        pixels.view(1, 3, *[1] * (decoded[0].ndim - 4), view.height, view.width)
    ).latent_dist
    assert view.height != view.width
    torch.testing.assert_close(decoded[0], posterior.mean, rtol=1e-3, atol=1e-3 * posterior.mean.std().item() + 1e-5)
    if "std" in sample.inputs["latent"]:  # in the mean's units
        scale = sample.inputs["latent"]["mean"].std((1, 2)) / posterior.mean.flatten(2)[0].std(1)
        torch.testing.assert_close(
            sample.inputs["latent"]["std"].flatten(1), posterior.std.flatten(2)[0] * scale[:, None], rtol=1e-3, atol=0
        )


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in ("sd1", "sd2", "sdxl")])
def test_timesteps_are_shifted_as_the_pipeline_shifts_them(family_project, name):
    project, levels = family_project(name), [0.9, 0.5, 0.1]
    pipeline = stock(project.model)
    process = open_family(project.config()).noise_process(TimestepsConfig(distribution="uniform"))
    for height, width in ((32, 32), (64, 128)):
        pipeline(prompt="a", height=height, width=width, sigmas=levels, max_sequence_length=8, **unguided(name))
        latents = torch.zeros(3, 4, height // 4, width // 4)
        torch.testing.assert_close(
            noised(process, latents, latents, torch.tensor(levels)).timesteps, pipeline.scheduler.sigmas[:3]
        )


@pytest.mark.parametrize(
    ("settings", "density"),
    [
        ({}, lambda t: np.exp(-(np.log(t / (1 - t)) ** 2) / 2) / (t * (1 - t) * math.sqrt(2 * math.pi))),
        (
            {"logit_mean": 0.5, "logit_std": 0.6},
            lambda t: np.exp(-((np.log(t / (1 - t)) - 0.5) ** 2) / 0.72) / (0.6 * t * (1 - t) * math.sqrt(2 * math.pi)),
        ),
        ({"distribution": "cosmap"}, lambda t: 2 / (math.pi * (1 - 2 * t + 2 * t**2))),
        ({"distribution": "uniform", "shift": 3}, lambda t: 3 / (3 - 2 * t) ** 2),
    ],
)
def test_timesteps_have_the_papers_densities(settings, density):
    quantiles = torch.arange(100_000) / 100_000
    times = draw_times(TimestepsConfig(**settings), quantiles, usual="logit_normal", shift=1)
    found, edges = np.histogram(times, bins=100, range=(0, 1), density=True)
    np.testing.assert_allclose(found[3:-3], density(edges[:-1] + 0.005)[3:-3], atol=0.01)


@pytest.mark.parametrize("scale", [1.29, -0.54])
def test_mode_sampling_equals_that_of_diffusers(scale):
    uniform = torch.rand(100, generator=torch.Generator().manual_seed(0))
    expected = compute_density_for_timestep_sampling(
        "mode", 100, mode_scale=scale, generator=torch.Generator().manual_seed(0)
    )
    config = TimestepsConfig(distribution="mode", mode_scale=scale)
    torch.testing.assert_close(draw_times(config, 1 - uniform, usual="", shift=1), expected)


def test_guidance_reaches_a_distilled_model_and_is_refused_for_others(family_project):
    with denoiser_calls() as calls:
        family_project("flux1-dev").train("train.steps=1", "train.global_batch_size=2", "model.guidance=3.5")
    assert {value for call in calls for value in call.inputs["guidance"].tolist()} == {3.5}
    for name, setting in (
        ("flux1-schnell", "model.guidance=1"),
        ("sd3", "model.prediction_type=epsilon"),
        ("sdxl", "model.max_tokens=100"),
    ):
        with pytest.raises(trainer.UsageError, match=setting.partition("=")[0]):
            family_project(name).preprocess(setting)


@pytest.mark.quick_cases(3)
@every_model
def test_plan_knows_the_size_of_the_cache(family_project, name):
    project = family_project(name)
    project.preprocess()
    reader, planned = CacheReader(project.manifest()), forecast(project.config(), 1)
    latent_bytes, text_bytes = reader.latent_and_text_bytes()
    assert (planned.latent_bytes, planned.text_bytes) == (latent_bytes, pytest.approx(text_bytes, rel=0.005))
    lengths = {len(sample.inputs["text"]["sequence"]) for _, sample in project.samples().values()}
    assert (len(lengths) > 1) == (name in ("z-image", "qwen-image"))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["flux1-dev", "qwen-image"])
def test_captions_encoded_in_each_step_train_as_cached_ones(family_project, name):
    project = family_project(name).set("train.steps=4", "train.global_batch_size=4")
    live = ("cache.captions=false", f"cache.path={project.folder}/live")
    assert project.encodes(*live) == (11, 0)
    assert len(project.manifest(*live).entries()) == 12
    assert_same_training(project.train(*live, into="live", preprocess=False), project.train(), 4)
    assert project.encodes(*live[1:]) == (0, len(CAPTIONS))


def test_a_cache_with_another_number_of_tokens_is_not_used(family_project, caplog):
    project = family_project("flux1-schnell")
    short = ("model.max_tokens=8", f"cache.path={project.folder}/short")
    assert project.encodes(*short) == (11, 5)
    assert "reads only the start of 4 over-long captions" in caplog.text
    with pytest.raises(trainer.UsageError, match=r"'max_tokens': 8.*'max_tokens': 512"):
        project.train(short[1], preprocess=False)
    assert project.encodes(short[1]) == (0, 5)


@pytest.mark.parametrize("name", ["qwen-image", "flux2-dev"])
def test_training_needs_only_the_denoiser_and_its_scheduler(family_project, name):
    project = family_project(name)
    project.preprocess()
    model, override = project.own_model()
    for component in ("vae", "text_encoder", "tokenizer"):
        shutil.rmtree(model / component)
    project.set("train.steps=1", "train.global_batch_size=2", "train.gradient_checkpointing=auto")
    output = project.train(override, preprocess=False)
    assert len(list(output.glob("export/*.safetensors"))) == 2


def test_sd3_without_its_t5_has_zeros_there(family_project):
    project = family_project("sd3")
    model, override = project.own_model()
    absent = {"text_encoder_3": [None, None], "tokenizer_3": [None, None]}
    (model / "model_index.json").write_text(json.dumps(json.loads((model / "model_index.json").read_text()) | absent))
    project.preprocess(override, "cache.name=clip")
    sequence = project.samples("cache.name=clip")["01.png"][1].inputs["text"]["sequence"]
    assert (len(sequence), bool(sequence[:77].any()), bool(sequence[77:].any())) == (333, True, False)
