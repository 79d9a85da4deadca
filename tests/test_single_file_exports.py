"""A transformer's single file, read back by diffusers' own converters."""

import json
from pathlib import Path

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file

import trainer
from tests.models import stock
from tests.projects import rarely
from trainer.families import open_family

PUBLISHED = {
    "flux2-dev": "guidance_in.in_layer.weight",
    "flux2-klein": "double_blocks.1.txt_attn.norm.key_norm.scale",
    "qwen-image": "transformer_blocks.0.attn.to_q.weight",
    "sd3": "model.diffusion_model.joint_blocks.0.x_block.attn2.qkv.bias",
    "z-image": "context_refiner.0.attention.qkv.weight",
}


def assert_loads_as(file, expected, model):
    options = {"config": str(model), "subfolder": "transformer"}
    loaded = type(expected).from_single_file(file, **options)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_single_file_has_the_originals_names_and_loads_in_diffusers(family_project, name):
    project = family_project(name)
    (file,) = trainer.export_checkpoint(project.config(), checkpoint="base", formats=["single-file"])
    tensors, pipeline = load_file(file), stock(project.model)
    assert PUBLISHED[name] in tensors
    assert name == "qwen-image" or not any("to_q" in key or "norm_out.linear" in key for key in tensors)
    assert_loads_as(file, pipeline.transformer, project.model)
    if name == "sd3":
        vae = type(pipeline.vae).from_single_file(file, config=str(project.model), subfolder="vae")
        torch.testing.assert_close(vae.state_dict(), pipeline.vae.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "method"), [("z-image", "full"), rarely("flux2-klein", "lora")])
def test_a_runs_single_file_holds_what_was_trained(family_project, name, method):
    project, exports = family_project(name), "export={single_file: true, merged: true, dtype: bf16}"
    export = project.train(f"method={method}", "train.steps=1", "optimizer={lr: 0.002}", exports) / "export"
    assert {tensor.dtype for tensor in load_file(export / "model.safetensors").values()} == {torch.bfloat16}
    assert_loads_as(export / "model.safetensors", stock(export / "pipeline").transformer.float(), project.model)
    assert "`model.safetensors`, in `models/diffusion_models`" in (export / "README.md").read_text()


@pytest.mark.parametrize("name", ["flux1-dev", "flux1-schnell"])
def test_flux1_comes_back_through_diffusers_converter(family_project, name):
    """The converter takes only the real width, so each row of the tiny model is repeated up to that."""
    project = family_project(name)
    (file,) = trainer.export_checkpoint(project.config(), checkpoint="base", formats=["single-file"])

    def widened(tensors):
        return {name: tensor.repeat_interleave(3072 // 32, dim=0) for name, tensor in tensors.items()}

    converted = convert_flux_transformer_checkpoint_to_diffusers(left := widened(load_file(file)))
    assert not left
    torch.testing.assert_close(converted, widened(stock(project.model).transformer.state_dict()), rtol=0, atol=0)


def test_flux1_dev_has_the_published_files_tensors_at_real_size(family_project):
    project = family_project("flux1-dev")
    model, override = project.own_model()
    (model / "transformer/config.json").write_text(json.dumps({"guidance_embeds": True}))
    original = open_family(project.config(override)).original
    shapes = {name: original.shape_of(stack) for name, stack in original.tensors.items()}
    assert len(shapes) == 780
    assert shapes["single_blocks.37.linear1.weight"] == (21504, 3072)
    assert shapes["double_blocks.18.txt_attn.qkv.bias"] == (9216,)


def test_the_card_of_a_lora_of_a_single_file_has_code_that_runs_and_names_the_replacements(family_project, monkeypatch):
    project = family_project("flux2-klein")
    (file,) = trainer.export_checkpoint(project.config(), checkpoint="base", formats=["single-file"])
    model = f"model={{path: {file}, base: {project.model}, vae: {project.model / 'vae'}}}"
    monkeypatch.chdir(project.train(model, "train.steps=1", "train.global_batch_size=2") / "export")
    for path in (Path(file), project.model):
        Path(path.name).symlink_to(path)
    text = Path("README.md").read_text()
    exec(text.split("```python")[1].split("```")[0], found := {})
    assert found["pipeline"].get_active_adapters()
    assert "| Replaced | `vae` by vae |" in text
    assert str(project.model.parent) not in text
