"""The checks that a text-to-image family should pass, as a pytest class to subclass. docs/plugins.md has an example."""

import inspect
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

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
from trainer.commands.inspection.forecast import forecast
from trainer.config.schema import TimestepsConfig
from trainer.families import open_family
from trainer.families.inputs import Inputs, map_tensors
from trainer.methods.lora.files import DIFFUSERS_FILE

__all__ = ["FamilySuite"]

_CAPTIONS = ("a dog", "a photo of a vase on a table", "berries", "a cat on a mat")
_HEIGHT, _WIDTH = 48, 80
_DEADLINE = 600


class FamilySuite:
    """A subclass defines `save_model`. The stock pipeline is the reference for everything."""

    family: str | None = None
    """`model.family`, if the model is not detected."""

    def save_model(self, folder: Path) -> None:
        """Save a tiny pipeline of the real architecture, with random weights."""
        raise NotImplementedError

    def load_stock(self, folder: Path) -> Any:
        return diffusers.DiffusionPipeline.from_pretrained(folder)

    def call_stock(self, pipeline: Any, prompt: str, *, guided: bool, **options: Any) -> np.ndarray:
        """The pipeline's images, at its own default guidance or without any."""
        return pipeline(prompt=prompt, **options, **{} if guided else {"guidance_scale": 1}).images

    def run_two_ranks(self, config: Path, *overrides: str) -> None:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = ["--module", "trainer", "run", f"--config={config}", *(f"--set={own}" for own in overrides)]
        with subprocess.Popen([*launcher, "--nproc-per-node=2", *command]) as job:
            try:
                assert job.wait(_DEADLINE) == 0
            finally:
                job.terminate()  # on which the launcher ends its ranks

    @pytest.fixture(scope="class")
    def folder(self, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """Holds the model, and a LoRA that has been trained on it."""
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
        family, pipeline = open_family(config := self._config(folder)), self.load_stock(folder / "model")
        reader = CacheReader(manifest := require_manifest(config))
        caption, (sample,) = manifest.table("texts")["captions"][0].as_py()[0], reader.read([0])
        denoiser, vae, decoded = getattr(pipeline, family.denoiser), pipeline.vae, list[Tensor]()
        decode = vae.decode

        def recording(latents: Tensor, **options: Any) -> Any:
            decoded.append(latents)
            return decode(latents, **options)

        vae.decode = recording
        with denoiser.register_forward_hook(lambda *given: tuple(map_tensors(list(given[2]), torch.zeros_like))):
            self._stock_image(pipeline, caption, guided=False)  # which therefore decodes its noise
        self._stock_image(pipeline, caption, guided=False)

        # The cache's units follow from the VAE's own encoding of the same picture.
        pixels = torch.from_numpy(np.array(Image.open(manifest.table("texts")["source"][0].as_py()))).permute(2, 0, 1)
        with torch.no_grad():
            own = vae.encode((pixels / 127.5 - 1).view(1, 3, *[1] * (decoded[0].ndim - 4), _HEIGHT, _WIDTH))
        mean, cached = own.latent_dist.mean.flatten(2)[0], sample.inputs["latent"]["mean"]
        scale = (cached.flatten(1).std(1) / mean.std(1))[:, None]
        offset = cached.flatten(1).mean(1, keepdim=True) - scale * mean.mean(1, keepdim=True)
        latents, expected = ((each.flatten(2)[0] * scale + offset).view(1, *cached.shape) for each in decoded)

        assert family.text
        inputs: Inputs = {"text": family.text.collate([sample.inputs["text"]])}
        noise, sigmas = latents, pipeline.scheduler.sigmas
        for sigma, following in pairwise(sigmas):
            with torch.no_grad():
                velocity = family.predict({family.denoiser: denoiser}, latents, sigma[None], inputs)
            latents = latents + (following - sigma) * velocity
        assert (latents - expected).norm() < 1e-3 * (expected - noise).norm()

    def test_timesteps_are_shifted_as_the_pipeline_shifts_them(self, folder: Path) -> None:
        family, pipeline, levels = open_family(self._config(folder)), self.load_stock(folder / "model"), [0.9, 0.5]
        if not (family.files.is_modular or "sigmas" in inspect.signature(pipeline).parameters):
            pytest.skip("the pipeline takes no sigmas")
        self._stock_image(pipeline, "a", guided=False, sigmas=levels)
        latents = torch.zeros(2, *family.latent.shapes({"image": (_HEIGHT, _WIDTH)})["mean"])
        process = family.noise_process(TimestepsConfig(distribution="uniform"))
        torch.testing.assert_close(
            process.timesteps(torch.tensor(levels), latents.shape[2:]), pipeline.scheduler.sigmas[:2]
        )

    def test_samples_and_exports_are_the_stock_pipelines(self, folder: Path) -> None:
        pipeline = self.load_stock(folder / "model")
        base = self._stock_image(pipeline, _CAPTIONS[1], guided=True)
        pipeline.load_lora_weights(folder / "lora/export", weight_name=DIFFUSERS_FILE)
        expected = self._stock_image(pipeline, _CAPTIONS[1], guided=True)
        assert np.abs(expected - base).max() > 3 / 255, "the LoRA hardly shows; make the model's weights larger"
        merged = self._stock_image(self.load_stock(folder / "lora/export/pipeline"), _CAPTIONS[1], guided=True)
        (during,) = (folder / "lora/samples/step-2").iterdir()
        (after,) = trainer.sample(self._config(folder), out=str(folder / "after")).images
        for image in (merged, *(np.array(Image.open(file)) / 255 for file in (during, after.file))):
            assert np.abs(image - expected).max() < 1.5 / 255

    def test_a_resume_is_exact(self, folder: Path) -> None:
        shutil.copytree(folder / "lora/checkpoints/step-1", folder / "resumed/checkpoints/step-1")
        torch.testing.assert_close(self._train(folder, "resumed"), _weights(folder / "lora", 2), rtol=0, atol=0)

    @pytest.mark.parametrize("setting", ["train.batch_size=1", "train.gradient_checkpointing=true"])
    def test_padding_and_checkpointing_change_no_gradient(self, folder: Path, setting: str) -> None:
        """With one image, the order of batches cannot differ. Its captions have different lengths."""
        (folder / "one").mkdir(exist_ok=True)
        shutil.copy(folder / "data/0.png", folder / "one")
        (folder / "one/0.txt").write_text("\n".join(_CAPTIONS))
        source = f"data.sources=[{{path: '{folder / 'one'}', several_captions: true, repeats: 4}}]"
        plain, other = (f"{setting.partition('=')[0]}-{number}" for number in range(2))
        self._train(folder, plain, source, "cache.name=one")
        self._train(folder, other, source, "cache.name=one", setting)
        _assert_same_training(folder / other, folder / plain)

    def test_plan_knows_the_size_of_the_cache(self, folder: Path) -> None:
        planned = forecast(config := self._config(folder), 1)
        latent_bytes, text_bytes = CacheReader(require_manifest(config)).latent_and_text_bytes()
        assert planned.latent_bytes == latent_bytes
        text = open_family(config).text
        if text and not text.is_trimmed:  # or it depends on a template's tokens, which are not foreseen
            assert planned.text_bytes == text_bytes

    @pytest.mark.parametrize(("method", "strategy"), [("full", "ddp"), ("lora", "fsdp2")])
    def test_two_ranks_end_with_one_processs_weights(self, folder: Path, method: str, strategy: str) -> None:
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
        return self.call_stock(pipeline, prompt, guided=guided, generator=torch.Generator().manual_seed(0), **options)[
            0
        ]


def _weights(output: Path, step: int) -> dict[str, Tensor]:
    files = (output / f"checkpoints/step-{step}").glob("weights-*")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def _assert_same_training(output: Path, reference: Path) -> None:
    found, expected, before = _weights(output, 2), _weights(reference, 2), _weights(reference, 1)
    error, change = (torch.cat([(own[n] - expected[n]).flatten() for n in expected]).norm() for own in (found, before))
    assert error < 1e-3 * change
