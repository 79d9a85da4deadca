"""Other trainers' LoRA files: every plain layout is read, and no tensor is dropped in silence."""

import json
from functools import cache

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainer
from tests.projects import rarely, saved
from trainer.families import open_family
from trainer.methods.lora.files import initial_lora, parse_lora
from trainer.methods.lora.layers import denoiser_layers, text_layers

PEFT, KOHYA = (".lora_A.weight", ".lora_B.weight"), (".lora_down.weight", ".lora_up.weight")
NAMED, OLD = (".lora_A.default.weight", ".lora_B.default.weight"), (".down.weight", ".up.weight")
FIRST, SINGLE, MID = (
    "transformer_blocks.0",
    "single_transformer_blocks.1",
    "mid_block.attentions.0.transformer_blocks.0",
)
CLIP = "encoder.layers.0"


def qkv(attention, names="to_q to_k to_v"):
    return [f"{attention}.{name}" for name in names.split()]


@pytest.fixture(scope="module")
def family_of(family_project):
    return cache(lambda name: open_family(family_project(name).config()))


def matrices(family, layers, rank=2):
    shapes = [(denoiser_layers(family) | text_layers(family))[layer] for layer in layers]
    rows, columns = sum(shape[0] for shape in shapes), shapes[0][1:]
    return torch.randn(rank, *columns), torch.randn(rows, rank, *[1] * (len(columns) - 1))


def entries(name, pair, endings=KOHYA):
    return {name + ending: matrix for ending, matrix in zip(endings, pair, strict=True)}


def read(family, tensors, metadata=None, with_text=True):
    return parse_lora(family, safetensors.torch.save(tensors, metadata), "the file", with_text=with_text)


def added(*adapters):
    return torch.cat([up.flatten(1) @ down.flatten(1) for down, up in adapters])


@pytest.mark.parametrize(
    ("model", "name", "endings", "layers"),
    [
        ("qwen-image", f"{FIRST}.attn.to_k", KOHYA, [f"{FIRST}.attn.to_k"]),
        ("qwen-image", f"transformer.{FIRST}.img_mod.1", KOHYA, [f"{FIRST}.img_mod.1"]),
        ("qwen-image", "lora_unet_norm_out_linear", KOHYA, ["norm_out.linear"]),
        ("flux1-dev", "base_model.model.proj_out", PEFT, ["proj_out"]),
        ("flux1-dev", f"{SINGLE}.proj_out", NAMED, [f"{SINGLE}.proj_out"]),
        ("flux1-dev", "transformer._orig_mod.norm_out.linear", PEFT, ["norm_out.linear"]),
        ("flux1-dev", "lora_unet_single_blocks_1_linear1", KOHYA, [*qkv(f"{SINGLE}.attn"), f"{SINGLE}.proj_mlp"]),
        ("flux1-dev", "diffusion_model.img_in", PEFT, ["x_embedder"]),
        ("flux1-dev", "lora_unet_vector_in_out_layer", KOHYA, ["time_text_embed.text_embedder.linear_2"]),
        ("flux1-dev", "double_blocks.0.processor.qkv_lora1", OLD, qkv(f"{FIRST}.attn")),
        ("flux1-dev", "double_blocks.0.processor.proj_lora2", OLD, [f"{FIRST}.attn.to_add_out"]),
        ("flux1-dev", "single_blocks.1.processor.qkv_lora", OLD, qkv(f"{SINGLE}.attn")),
        ("flux2-klein", f"transformer.{FIRST}.ff.linear_in", KOHYA, [f"{FIRST}.ff.linear_in"]),
        ("flux2-klein", "lora_unet_single_stream_modulation_lin", KOHYA, ["single_stream_modulation.linear"]),
        ("flux2-klein", "diffusion_model.txt_in", PEFT, ["context_embedder"]),
        ("z-image", "transformer.layers.0.attention.to_out.0", KOHYA, ["layers.0.attention.to_out.0"]),
        ("z-image", "layers.0.feed_forward.w1", NAMED, ["layers.0.feed_forward.w1"]),
        ("z-image", "lora_unet_noise_refiner_0_attention_out", KOHYA, ["noise_refiner.0.attention.to_out.0"]),
        ("z-image", "diffusion_model.final_layer.linear", PEFT, ["all_final_layer.2-1.linear"]),
        ("wan21", "lora_unet_blocks_0_self_attn_o", KOHYA, ["blocks.0.attn1.to_out.0"]),
        ("wan21", "diffusion_model.blocks.1.ffn.2", PEFT, ["blocks.1.ffn.net.2"]),
        ("wan21-i2v", "blocks.0.cross_attn.k_img", NAMED, ["blocks.0.attn2.add_k_proj"]),
        ("sd3", "lora_unet_joint_blocks_0_x_block_attn2_qkv", KOHYA, qkv(f"{FIRST}.attn2")),
        ("sd3", "lora_unet_joint_blocks_0_context_block_mlp_fc2", KOHYA, [f"{FIRST}.ff_context.net.2"]),
        ("sd3", "lora_transformer_transformer_blocks_0_attn_to_add_out", KOHYA, [f"{FIRST}.attn.to_add_out"]),
        ("sdxl", "lora_unet_input_blocks_2_0_op", KOHYA, ["down_blocks.0.downsamplers.0.conv"]),
        ("sdxl", f"unet.{MID}.attn1.processor.to_out_lora", OLD, [f"{MID}.attn1.to_out.0"]),
        ("sdxl", f"unet.{MID}.attn2.to_k.lora", OLD, [f"{MID}.attn2.to_k"]),
        ("sdxl", "lora_te2_text_model_encoder_layers_0_mlp_fc1", KOHYA, [f"text_encoder_2.text_model.{CLIP}.mlp.fc1"]),
        ("sdxl", f"text_encoder.text_model.{CLIP}.mlp.fc2.lora_linear_layer", OLD, [f"text_encoder.{CLIP}.mlp.fc2"]),
    ],
)
def test_each_layout_gives_the_layers_what_the_file_adds(family_of, model, name, endings, layers):
    pair = matrices(family_of(model), layers)
    alpha = {f"{name}.alpha": torch.tensor(0.5)} if endings == KOHYA else {}
    lora = read(family_of(model), entries(name, pair, endings) | alpha)
    assert list(lora) == layers
    torch.testing.assert_close(added(*lora.values()), added(pair) / (4 if alpha else 1))


@pytest.mark.parametrize(
    ("model", "name", "layer"),
    [
        ("flux1-dev", "lora_unet_final_layer_adaLN_modulation_1", "norm_out.linear"),
        ("flux2-klein", "diffusion_model.final_layer.adaLN_modulation.1", "norm_out.linear"),
        (
            "sd3",
            "lora_unet_joint_blocks_1_context_block_adaLN_modulation_1",
            "transformer_blocks.1.norm1_context.linear",
        ),
    ],
)
def test_the_originals_shift_and_scale_change_places(family_of, model, name, layer):
    shift, scale = added(pair := matrices(family_of(model), [layer])).chunk(2)
    torch.testing.assert_close(added(read(family_of(model), entries(name, pair))[layer]), torch.cat([scale, shift]))


@pytest.mark.parametrize("model", [rarely("flux2-klein")])
def test_a_swapped_layer_that_only_a_file_brings_is_trained_and_exported(family_project, family_of, model):
    project, name = family_project(model), "diffusion_model.final_layer.adaLN_modulation.1"
    tensors = entries(name, matrices(family_of(model), ["norm_out.linear"]), PEFT)
    safetensors.torch.save_file(tensors, file := project.folder / "start.safetensors")
    project.train(f"lora.init_from={file}", "train.steps=1", "optimizer.lr=1e-12")
    assert len(saved(project.output, 1)) == 2
    torch.testing.assert_close(safetensors.torch.load_file(project.output / "export/lora.comfy.safetensors"), tensors)


@given(data=st.data())
def test_any_layers_come_back_from_any_spelling_of_diffusers_names(family_of, data):
    models = ["flux1-dev", "flux2-klein", "qwen-image", "sd3", "sdxl", "wan21", "z-image"]
    family = family_of(data.draw(st.sampled_from(models)))
    layers = data.draw(st.lists(st.sampled_from(sorted(denoiser_layers(family))), min_size=1, max_size=4, unique=True))
    dotted = ["", f"{family.denoiser}.", "diffusion_model.", "model.diffusion_model.", "base_model.model."]
    prefix = data.draw(st.sampled_from([*dotted, "lora_unet_", "lora_transformer_", "lycoris_"]))
    endings, expected, tensors = data.draw(st.sampled_from([PEFT, KOHYA, NAMED])), {}, {}
    for layer in layers:
        expected[layer] = matrices(family, [layer], data.draw(st.integers(1, 3)))
        tensors |= entries(prefix + (layer if prefix in dotted else layer.replace(".", "_")), expected[layer], endings)
    torch.testing.assert_close({layer: tuple(adapter) for layer, adapter in read(family, tensors).items()}, expected)


def test_what_is_left_out_is_named(family_of, caplog):
    family, one = family_of("sdxl"), torch.ones(1, 1)
    tensors = entries("lora_unet_conv_in", matrices(family, ["conv_in"]))
    tensors |= entries("lora_te2_text_projection", (one, one.clone())) | {"bundle_emb.style.clip_l": one.clone()}
    for with_text, reason in ((True, "text projection"), (False, "only with lora.text_encoder")):
        caplog.clear()
        assert list(read(family, tensors, with_text=with_text)) == ["conv_in"]
        embeddings, projection = caplog.messages
        assert "1 tensor, such as bundle_emb.style.clip_l" in embeddings
        assert "2 tensors, such as lora_te2_text_projection" in projection and reason in projection


def test_a_tensor_without_a_place_is_refused_by_name(family_of):
    family = family_of("flux1-dev")
    down, up = matrices(family, ["proj_out"])
    good = entries("transformer.proj_out", (down, up))
    for more, words in (
        (
            entries("lora_unet_double_blocks_7_img_mlp_0", (down, up)),
            "has no layer lora_unet_double_blocks_7_img_mlp_0",
        ),
        (entries("lora_unet_final_layer_linear", (down, up)), "adapts proj_out twice"),
        (entries("transformer.proj_out", (down, up), NAMED), "not a plain LoRA"),
        ({"transformer.proj_out.lora_B.bias": up[:, 0]}, r"it has transformer\.proj_out\.lora_B\.bias"),
        ({"lora_unet_img_in.lora_down.weight": down}, "lora_unet_img_in has no up matrix"),
        ({"lora_unet_img_in.alpha": torch.ones(())}, "lora_unet_img_in has no down matrix"),
        ({"transformer.proj_out.lora_up.weight": up[:, :1]}, r"proj_out has the shapes \[16, 1\] and \[2, 32\]"),
        ({"transformer.proj_out.lora_up.weight": up / 0}, "is not finite"),
        ({"transformer.proj_out.alpha": torch.ones(2)}, "proj_out has the shapes"),
    ):
        with pytest.raises(trainer.UsageError, match=words):
            read(family, good | {name: tensor.clone() for name, tensor in more.items()})
    for settings in ("{", "[1]", '{"transformer.lora_alpha": "8"}', '{"transformer.alpha_pattern": {"(": 1}}'):
        with pytest.raises(trainer.UsageError, match="the file"):
            read(family, good, {"lora_adapter_metadata": settings})


def test_pefts_alpha_is_read_from_the_config_beside_the_file(family_project, family_of):
    project, family, layers = family_project("flux1-dev"), family_of("flux1-dev"), ("proj_out", "x_embedder")
    pairs = {layer: matrices(family, [layer], rank=4) for layer in layers}
    tensors = {k: t for layer in layers for k, t in entries(f"base_model.model.{layer}", pairs[layer], PEFT).items()}
    safetensors.torch.save_file(tensors, file := project.folder / "adapter_model.safetensors")
    config = project.config(f"lora.init_from={file}")
    with pytest.raises(trainer.UsageError, match=r"no file .*adapter_config\.json\. That file holds the LoRA's alpha"):
        initial_lora(config, family)
    file.with_name("adapter_config.json").write_text('{"r": 4}')
    with pytest.raises(trainer.UsageError, match="has no lora_alpha"):
        initial_lora(config, family)

    settings = {"r": 4, "lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"x_embedder": 1}}
    file.with_name("adapter_config.json").write_text(json.dumps(settings))
    for layer, scale in zip(layers, (3, 0.5), strict=True):
        torch.testing.assert_close(added(initial_lora(config, family)[layer]), added(pairs[layer]) * scale)


@pytest.mark.parametrize("key", ["lora.init_from", "model.training_adapter"])
def test_a_file_that_does_not_fit_is_refused_before_any_encoding(project, key):
    tensors = entries("lora_unet_img_in", (torch.ones(1, 1), torch.ones(1, 1)))
    safetensors.torch.save_file(tensors, project.folder / "pytorch_lora_weights.safetensors")
    with pytest.raises(trainer.UsageError, match=f"{key}: .* has no layer lora_unet_img_in"):
        project.train(f"{key}={project.folder}")
    assert not list(project.cache.glob("shards/*"))
