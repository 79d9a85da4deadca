"""The suite that plug-in authors get: on the families that use only their surface, and on one that does not."""

import json

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from sentencepiece import SentencePieceTrainer

import trainer
from tests.models import save_model
from tests.processes import run_ranks
from tests.projects import metrics, pixels, sets
from trainer.families import open_family
from trainer.plugins import unpack
from trainer.testing import FamilySuite


class Suite(FamilySuite):
    def save_model(self, folder):
        save_model(self.model, folder)

    def run_two_ranks(self, config, *overrides):
        run_ranks(config, *sets(*overrides), ranks=2)  # forked, which spares the imports


@pytest.mark.exhaustive
class TestFlux1(Suite):
    model = "flux1-dev"


@pytest.mark.exhaustive
class TestKrea2(Suite):
    model = "krea2"

    def call_stock(self, pipeline, prompt, *, guided, **options):
        return pipeline(prompt, **options, **{} if guided else {"guidance_scale": 0}).images


UNPADDED_NEGATIVE = "berries, " * 20 + "a vase"


def make_mask_boolean(transformer, args, kwargs):
    if "joint_attention_kwargs" in kwargs:  # the pipeline's calls, and not the family's
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].bool()}
    return None


class TestChroma(Suite):
    """The stock pipeline's mask is a float, which hides no padding. The family hides it, as ComfyUI does.

    So the suite's reference is the pipeline with a boolean mask. The two tests here use the unchanged pipeline, which
    must agree where there is no padding, and must not where there is.
    """

    model = "chroma"
    unpadded_and_padded = pytest.mark.parametrize(
        ("caption", "is_padded"), [("a dog, " * 20 + "a dog", False), ("a dog", True)], ids=["unpadded", "padded"]
    )

    def load_stock(self, folder):
        pipeline = super().load_stock(folder)
        pipeline.transformer.register_forward_pre_hook(make_mask_boolean, with_kwargs=True)
        return pipeline

    def unchanged_stock_image(self, pipeline, caption):
        size = {"height": 48, "width": 80, "num_inference_steps": 2, "max_sequence_length": 16}
        noise = torch.Generator().manual_seed(0)
        return pipeline(caption, negative_prompt=UNPADDED_NEGATIVE, generator=noise, output_type="np", **size).images[0]

    @unpadded_and_padded
    def test_predict_equals_the_unchanged_pipeline_only_without_padding(self, folder, caption, is_padded):
        family = open_family(trainer.load_config(folder / "run.yaml", ["model.max_tokens=16"]))
        pipeline = diffusers.ChromaPipeline.from_pretrained(folder / "model")
        calls = []
        with pipeline.transformer.register_forward_hook(
            lambda _, args, kwargs, output: calls.append((kwargs, output[0])), with_kwargs=True
        ):
            self.unchanged_stock_image(pipeline, caption)
        arguments, tokens = calls[0]
        assert arguments["attention_mask"].is_floating_point(), "diffusers has mended its mask, so drop the patch"
        assert (arguments["attention_mask"] == 0).any() == is_padded

        like = torch.empty(1, *family.latent.shapes({"image": (48, 80)})["mean"])
        with torch.no_grad():
            inputs = {"text": family.text.encode(pipeline, [caption])}
            noisy = unpack(arguments["hidden_states"], like)
            velocity = family.denoise({"transformer": pipeline.transformer}, noisy, arguments["timestep"], inputs)
        error = (velocity - unpack(tokens, like)).norm() / velocity.norm()
        assert error > 1e-2 if is_padded else error < 1e-5

    @unpadded_and_padded
    def test_a_sample_equals_the_unchanged_pipelines_only_without_padding(self, folder, tmp_path, caption, is_padded):
        settings = ["model.max_tokens=16", f"sample.negative_prompt={UNPADDED_NEGATIVE}"]
        config = trainer.load_config(folder / "run.yaml", settings)
        (sample,) = trainer.sample(config, [caption], out=str(tmp_path)).images
        pipeline = diffusers.ChromaPipeline.from_pretrained(folder / "lora/export/pipeline")
        expected = self.unchanged_stock_image(pipeline, caption)
        error = np.abs(np.array(Image.open(sample.file)) / 255 - expected).max()
        assert (error > 1.5 / 255) == is_padded, error


@pytest.mark.exhaustive
class TestAnima(Suite):
    model = "anima"

    def load_stock(self, folder):
        pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipeline.load_components()
        return pipeline

    def call_stock(self, pipeline, prompt, *, guided, **options):
        pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(4.0 if guided else 1.0))
        return pipeline(prompt=prompt, output="images", **options)


def test_anima_trains_and_samples_past_the_end_of_diffusers_rotary_table(family_project):
    """The published table ends at 2048 px. This one is cut short, to end below the images' 32."""
    project = family_project("anima").set("train.steps=1", "train.global_batch_size=2")
    project.set("sample={every: 1, steps: 1, prompts: [a dog], height: 32, width: 64}")
    model, override = project.own_model()
    file = model / "transformer/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_size": [1, 2, 2]}))
    short, long = project.train(override, into="short"), project.train(into="long")
    assert metrics(short)[0]["loss"] == metrics(long)[0]["loss"]
    ours, expected = (pixels(next(output.glob("samples/step-1/*.png"))) for output in (short, long))
    assert ours.equal(expected)


def test_chroma_runs_with_a_tokenizer_and_a_scheduler_like_the_published_ones(family_project):
    """The tokenizer is only a spiece.model, and the scheduler has beta sigmas. Each needs a library of its own."""
    project = family_project("chroma").set("train.steps=1", "train.global_batch_size=2")
    model, override = project.own_model()
    (model / "tokenizer/tokenizer.json").unlink()
    (model / "tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')
    with (model / "tokenizer/spiece.model").open("wb") as stream:
        special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        SentencePieceTrainer.train(sentence_iterator=iter(["a dog"]), model_writer=stream, vocab_size=8, **special)
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"tokenizer": ["transformers", "T5Tokenizer"]}))
    file = model / "scheduler/scheduler_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_beta_sigmas": True}))

    output = project.train(override, "sample={every: 1, steps: 2, prompts: [a dog]}")
    assert list(output.glob("samples/step-1/*.png"))
    tokenizer = open_family(project.config(override)).components.load("tokenizer")
    assert tokenizer.decode(tokenizer("a dog").input_ids, skip_special_tokens=True) == "a dog"
