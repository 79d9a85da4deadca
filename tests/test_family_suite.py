"""The suite that plug-in authors get: on the families that use only their surface, and on one that does not."""

import json

import diffusers
import pytest
from sentencepiece import SentencePieceTrainer

from tests.models import save_model
from tests.processes import run_ranks
from tests.projects import metrics, pixels, sets
from trainer.families import open_family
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


class TestChroma(Suite):
    model = "chroma"

    def load_stock(self, folder):
        """With the boolean mask that the pipeline means to pass."""
        pipeline = super().load_stock(folder)
        pipeline.transformer.register_forward_pre_hook(
            lambda _, args, kwargs: (
                (args, kwargs | {"attention_mask": kwargs["attention_mask"].bool()})
                if "joint_attention_kwargs" in kwargs
                else None
            ),
            with_kwargs=True,
        )
        return pipeline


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
