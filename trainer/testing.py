"""The checks that a text-to-image family should pass, as a pytest class to subclass. docs/plugins.md has an example."""

import inspect
import shutil
import subprocess
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from PIL import Image
from torch import Tensor

import trainer
from trainer.cache.compatibility import require_manifest
from trainer.cache.reader import CacheReader
from trainer.commands.plan import forecast
from trainer.config.schema import TimestepsConfig
from trainer.families import open_family
from trainer.families.inputs import Inputs, map_tensors
from trainer.methods.lora.files import DIFFUSERS_FILE

__all__ = ["FamilySuite"]

_CAPTIONS = ("a dog", "a photo of a vase on a table", "berries", "a cat on a mat")
_HEIGHT = 48
_WIDTH = 80
_DEADLINE_SECONDS = 600


class FamilySuite:
    """Tests that hold a family to its stock pipeline. A subclass named `Test...` defines `save_model`."""

    family: str | None = None
    """`model.family`, if the model is not detected."""

    def save_model(self, folder: Path) -> None:
        """Save a tiny pipeline of the real architecture, with random weights."""
        raise NotImplementedError

    def load_stock(self, folder: Path) -> Any:
        """Load the stock pipeline from a folder that `save_model` or an export has written."""
        return diffusers.DiffusionPipeline.from_pretrained(folder)

    def call_stock(self, pipeline: Any, prompt: str, *, guided: bool, **options: Any) -> np.ndarray:
        """The pipeline's images, at its own default guidance or without any."""
        if not guided:
            options["guidance_scale"] = 1
        return pipeline(prompt=prompt, **options).images

    def run_two_ranks(self, config: Path, *overrides: str) -> None:
        """Train on two ranks with torchrun. The overrides have the syntax of `--set`."""
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = ["--module", "trainer", "run", f"--config={config}", *(f"--set={override}" for override in overrides)]
        with subprocess.Popen([*launcher, "--nproc-per-node=2", *command]) as job:
            try:
                assert job.wait(_DEADLINE_SECONDS) == 0
            finally:
                job.terminate()  # on which the launcher ends its ranks

    @pytest.fixture(scope="class")
    def folder(self, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """A folder with the model, its data, `run.yaml`, and in `lora/` a run of two steps."""
        folder = tmp_path_factory.mktemp("family")
        torch.manual_seed(0)
        self.save_model(folder / "model")
        (folder / "data").mkdir()
        for number, caption in enumerate(_CAPTIONS):
            coarse = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize((_WIDTH, _HEIGHT)).save(folder / f"data/{number}.png")
            (folder / f"data/{number}.txt").write_text(caption)
        config = {
            "output_dir": str(folder / "lora"),
            "model": {"path": str(folder / "model"), "family": self.family},
            "data": {"resolution": 64, "bucket_step": 16, "sources": [str(folder / "data")]},
            "cache": {"path": str(folder / "cache")},
            "lora": {"rank": 4, "alpha": 2},
            "train": {
                "precision": "fp32",
                "steps": 2,
                "batch_size": 2,
                "global_batch_size": 4,
                "gradient_checkpointing": False,
            },
            "optimizer": {"lr": 0.05, "eps": 1e-4},
            "checkpoint": {"every": 1},
            "sample": {"prompts": [_CAPTIONS[1]], "steps": 2, "height": _HEIGHT, "width": _WIDTH},
            "report": {"html": False},
            "distributed": {"probe": False},
        }
        (folder / "run.yaml").write_text(yaml.safe_dump(config))
        self._train(folder, "lora", "sample.every=2", "export.merged=true")
        return folder

    def test_predict_on_cached_captions_denoises_as_the_pipeline_does(self, folder: Path) -> None:
        """This covers the text, the packing, the positions, the time's scale, the sign and the latents' units."""
        config = self._config(folder)
        family = open_family(config)
        assert family.text
        manifest = require_manifest(config)
        (sample,) = CacheReader(manifest).read([0])
        caption = manifest.table("texts")["captions"][0].as_py()[0]
        image = Image.open(manifest.table("texts")["source"][0].as_py())

        pipeline = self.load_stock(folder / "model")
        denoiser = getattr(pipeline, family.denoiser)
        with denoiser.register_forward_hook(_predict_zeros):  # the pipeline then decodes the noise that it began with
            stock_noise = self._stock_latents(pipeline, caption)
        stock_result = self._stock_latents(pipeline, caption)
        to_cache_units = _unit_conversion(pipeline.vae, image, sample.inputs["latent"]["mean"], stock_result.ndim)
        noise = to_cache_units(stock_noise)
        expected = to_cache_units(stock_result)

        inputs: Inputs = {"text": family.text.collate([sample.inputs["text"]])}
        latents = noise
        for sigma, next_sigma in pairwise(pipeline.scheduler.sigmas):
            with torch.no_grad():
                velocity = family.denoise({family.denoiser: denoiser}, latents, sigma[None], inputs)
            latents = latents + (next_sigma - sigma) * velocity
        assert (latents - expected).norm() < 1e-3 * (expected - noise).norm()

    def test_timesteps_are_shifted_as_the_pipeline_shifts_them(self, folder: Path) -> None:
        family = open_family(self._config(folder))
        pipeline = self.load_stock(folder / "model")
        if not (family.files.is_modular or "sigmas" in inspect.signature(pipeline).parameters):
            pytest.skip("the pipeline takes no sigmas")
        levels = [0.9, 0.5]
        self._stock_image(pipeline, "a", guided=False, sigmas=levels)
        process = family.noise_process(TimestepsConfig(distribution="uniform"))
        shifted = process.timesteps(torch.tensor(levels), family.latent.grid({"image": (_HEIGHT, _WIDTH)}))
        torch.testing.assert_close(shifted, pipeline.scheduler.sigmas[:2])

    def test_samples_and_exports_are_the_stock_pipelines(self, folder: Path) -> None:
        pipeline = self.load_stock(folder / "model")
        base = self._stock_image(pipeline, _CAPTIONS[1], guided=True)
        pipeline.load_lora_weights(folder / "lora/export", weight_name=DIFFUSERS_FILE)
        expected = self._stock_image(pipeline, _CAPTIONS[1], guided=True)
        assert np.abs(expected - base).max() > 3 / 255, "the LoRA hardly shows; make the model's weights larger"
        merged = self._stock_image(self.load_stock(folder / "lora/export/pipeline"), _CAPTIONS[1], guided=True)
        (during,) = (folder / "lora/samples/step-2").iterdir()
        (after,) = trainer.sample(self._config(folder), out=str(folder / "after")).images
        samples = [np.array(Image.open(file)) / 255 for file in (during, after.file)]
        for image in [merged, *samples]:
            assert np.abs(image - expected).max() < 1.5 / 255

    def test_a_resume_is_exact(self, folder: Path) -> None:
        shutil.copytree(folder / "lora/checkpoints/step-1", folder / "resumed/checkpoints/step-1")
        torch.testing.assert_close(self._train(folder, "resumed"), _weights(folder / "lora", 2), rtol=0, atol=0)

    @pytest.mark.parametrize("setting", ["train.batch_size=1", "train.gradient_checkpointing=true"])
    def test_padding_and_checkpointing_change_no_gradient(self, folder: Path, setting: str) -> None:
        """The data is one image with captions of different lengths, so the batch size cannot change the order."""
        (folder / "one").mkdir(exist_ok=True)
        shutil.copy(folder / "data/0.png", folder / "one")
        (folder / "one/0.txt").write_text("\n".join(_CAPTIONS))
        source = f"data.sources=[{{path: '{folder / 'one'}', several_captions: true, repeats: 4}}]"
        key, _, _ = setting.partition("=")
        plain = f"{key}-plain"
        changed = f"{key}-changed"
        self._train(folder, plain, source, "cache.name=one")
        self._train(folder, changed, source, "cache.name=one", setting)
        _assert_same_training(folder / changed, folder / plain)

    def test_plan_knows_the_size_of_the_cache(self, folder: Path) -> None:
        config = self._config(folder)
        planned = forecast(config, 1)
        latent_bytes, text_bytes = CacheReader(require_manifest(config)).latent_and_text_bytes()
        assert planned.latent_bytes == latent_bytes
        text = open_family(config).text
        if text and not text.is_trimmed:  # or it depends on a template's tokens, which are not foreseen
            assert planned.text_bytes == text_bytes

    @pytest.mark.parametrize(("method", "strategy"), [("full", "ddp"), ("lora", "fsdp2")])
    def test_two_ranks_end_with_the_weights_of_one_process(self, folder: Path, method: str, strategy: str) -> None:
        if torch.accelerator.device_count() == 1:
            pytest.skip("it needs two GPUs or none")
        settings = [f"method={method}"]
        if method == "full":  # the LoRA's rate would ruin the weights
            settings.append("optimizer.lr=1e-3")
        self._train(folder, method, *settings)
        self.run_two_ranks(
            folder / "run.yaml", *settings, f"distributed.strategy={strategy}", f"output_dir={folder / strategy}"
        )
        _assert_same_training(folder / strategy, folder / method)

    def _config(self, folder: Path, *overrides: str) -> trainer.Config:
        return trainer.load_config(folder / "run.yaml", overrides)

    def _train(self, folder: Path, name: str, *overrides: str) -> dict[str, Tensor]:
        trainer.train(self._config(folder, f"output_dir={folder / name}", *overrides))
        return _weights(folder / name, 2)

    def _stock_image(self, pipeline: Any, prompt: str, *, guided: bool, **options: Any) -> np.ndarray:
        options |= {"height": _HEIGHT, "width": _WIDTH, "num_inference_steps": 2, "output_type": "np"}
        generator = torch.Generator().manual_seed(0)
        return self.call_stock(pipeline, prompt, guided=guided, generator=generator, **options)[0]

    def _stock_latents(self, pipeline: Any, prompt: str) -> Tensor:
        """The latents that the pipeline gives its VAE to decode, without guidance."""
        with mock.patch.object(pipeline.vae, "decode", wraps=pipeline.vae.decode) as decode:
            self._stock_image(pipeline, prompt, guided=False)
        return decode.call_args.args[0]


def _predict_zeros(denoiser: Any, args: tuple, outputs: tuple) -> tuple:
    return tuple(map_tensors(list(outputs), torch.zeros_like))


def _unit_conversion(vae: Any, image: Image.Image, cached: Tensor, ndim: int) -> Callable[[Tensor], Tensor]:
    """The function from the VAE's latents to the cache's, found by comparing their encodings of the same image.

    `ndim` is 5 for a video VAE, whose latents have an axis of frames.
    """
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    if ndim == 5:
        pixels = pixels.unsqueeze(2)
    with torch.no_grad():
        encoded = vae.encode(pixels.contiguous()).latent_dist.mean.flatten(2)[0]
    scale = cached.flatten(1).std(1, keepdim=True) / encoded.std(1, keepdim=True)
    offset = cached.flatten(1).mean(1, keepdim=True) - scale * encoded.mean(1, keepdim=True)
    return lambda latents: (latents.flatten(2)[0] * scale + offset).view(1, *cached.shape)


def _weights(output: Path, step: int) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for file in (output / f"checkpoints/step-{step}").glob("weights-*"):
        weights |= safetensors.torch.load_file(file)
    return weights


def _distance(weights: dict[str, Tensor], reference: dict[str, Tensor]) -> Tensor:
    return torch.cat([(weights[name] - reference[name]).flatten() for name in reference]).norm()


def _assert_same_training(output: Path, reference: Path) -> None:
    """Assert that two runs' last weights differ by less than a thousandth of what the last step changed."""
    expected = _weights(reference, 2)
    last_change = _distance(_weights(reference, 1), expected)
    assert _distance(_weights(output, 2), expected) < 1e-3 * last_change
