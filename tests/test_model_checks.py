"""What a model's headers show: refused by `plan` and before any encoding, or named if it is left out."""

import logging

import psutil
import pytest
import torch

from tests.model_files import (
    PREFIX,
    as_single_file,
    configs_of,
    family_of,
    scaled,
    weights_of,
    write_sparse,
    written,
)
from tests.projects import edit_weights
from trainer import UsageError
from trainer.commands.plan import forecast
from trainer.families import check_model, detect_base
from trainer.families.loading import conversion
from trainer.families.loading.single_file import SingleFile

ONE = torch.ones(1)
FLUX = {"vector_in.in_layer.weight": (1, 768), "guidance_in.in_layer.weight": (1, 256), "img_in.weight": (1, 64)}


def check(project, *overrides):
    check_model(family_of(project, *overrides), project.config(*overrides), encodes=True)


def original_unet(project):
    return conversion.unet_layout(weights_of(project.model / "unet"), family_of(project).components.denoiser_settings)


def test_an_unusable_denoiser_is_refused_by_plan_and_before_any_encoding(project):
    unet = original_unet(project)
    single = as_single_file(project, unet | {f"{PREFIX}out.2.weight": unet[f"{PREFIX}out.2.weight"].to(torch.uint8)})
    for command in (project.train, project.preprocess, lambda *given: forecast(project.config(*given), 1)):
        with pytest.raises(UsageError, match=r"the unet in .*single\.safetensors is quantised .*out\.2\.weight is U8"):
            command(*single)
    assert not project.cache.exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"img_in.weight.absmax": ONE}, "is quantised"),
        ({"img_in.weight_scale_2": ONE}, "is quantised"),
        ({"img_in.scale_weight": torch.ones(3)}, r"img_in\.scale_weight is F32 \[3\], for \[16, 16\]"),
        ({"img_in.scale_weight": ONE.to(torch.uint8)}, r"img_in\.scale_weight is U8"),
        ({"absent.scale_weight": ONE}, r"absent\.scale_weight has no weight"),
        ({"img_in.factor": ONE}, r"no place for: img_in\.factor"),
        ({"img_in.bias": ONE}, r"img_in\.bias is \[1\], not \[16\]"),
        ({"img_in.bias": None}, r"lacks 1 tensor: img_in\.bias"),
    ],
    ids=range(8),
)
def test_a_header_that_does_not_fit_is_refused_in_a_file_and_in_a_folder(family_project, change, words):
    project = family_project("qwen-image")
    stored = scaled(weights_of(project.model / "transformer"))[0] | change
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    model, folder = project.own_model()
    edit_weights(model / "transformer", lambda tensors: (tensors.clear(), tensors.update(stored)))
    for overrides in (as_single_file(project, stored), [folder]):
        with pytest.raises(UsageError, match=words):
            check(project, *overrides)


def test_a_folders_further_layer_and_missing_shard_are_refused(project):
    model, override = project.own_model()
    layer = {name: t for name, t in weights_of(model / "text_encoder").items() if "layers.0." in name}
    edit_weights(model / "text_encoder", lambda all: all.update({k.replace(".0.", ".9."): t for k, t in layer.items()}))
    with pytest.raises(UsageError, match=r"the text_encoder in .* no place for: encoder\.layers\.9\."):
        check(project, override)

    model, override = project.own_model("sharded")
    (model / "unet/diffusion_pytorch_model.safetensors").unlink()
    family_of(project).components.load("unet").save_pretrained(model / "unet", max_shard_size="100kB")
    check(project, override)
    min(model.glob("unet/*-of-*")).unlink()
    with pytest.raises(UsageError, match=r"the unet in .* lacks \d+ tensors"):
        check(project, override)


def test_every_tensor_that_is_left_out_is_named_once(project, caplog):
    caplog.set_level(logging.INFO, "trainer")
    harmless = {"alphas_cumprod": ONE, "first_stage_model.loss.logvar": ONE}
    unknown = {"control_model.input": ONE, "text_encoders.gemma.weight": ONE, f"{PREFIX}stray": ONE}
    vae = conversion.vae_layout(weights_of(project.model / "vae"))
    tensors = original_unet(project) | vae | {name: ONE.clone() for name in harmless | unknown}
    family = family_of(project, *as_single_file(project, tensors))
    check_model(family, project.config(), encodes=True)
    family.components.load("unet"), family.components.load("vae")
    for name in harmless | unknown:
        short = name.removeprefix(PREFIX).removeprefix("first_stage_model.")
        levels = [record.levelname for record in caplog.records if short in record.getMessage()]
        assert levels == ["INFO" if name in harmless else "WARNING"], name


def test_a_tensor_under_two_names_and_a_replaced_vae_are_named(project, caplog):
    caplog.set_level(logging.INFO, "trainer")
    clip = conversion.clip_layout(weights_of(project.model / "text_encoder"), "conditioner.embedders.0.transformer.")
    clip["conditioner.embedders.0.transformer.final_layer_norm.bias"] = ONE
    tensors = original_unet(project) | clip | conversion.vae_layout(weights_of(project.model / "vae"))
    check(project, *as_single_file(project, tensors), f"model.vae={written(project, tensors, 'other')}")
    for words in ("final_layer_norm.bias (a second copy)", "model.vae replaces the vae in", "only the vae of"):
        assert caplog.text.count(words) == 1


def test_an_fp8_weight_without_a_scale_among_scaled_ones_is_refused(family_project):
    project = family_project("qwen-image")
    stored = scaled(weights_of(project.model / "transformer"))[0]
    del stored["txt_in.scale_weight"]
    with pytest.raises(UsageError, match=r"has no scale for txt_in\.weight"):
        check(project, *as_single_file(project, stored))


def test_a_variants_small_norm_is_not_left_out(project):
    norm = {f"{PREFIX}middle_block.1.transformer_blocks.0.attn1.q_norm.weight": ONE}
    with pytest.raises(UsageError, match=r"no place for: .*q_norm\.weight"):
        check(project, *as_single_file(project, original_unet(project) | norm))


def test_a_text_encoder_in_the_wrong_place_is_refused(family_project):
    project = family_project("flux1-dev")
    clip = written(project, weights_of(project.model / "text_encoder"), "clip_l")
    for override, words in (
        (f"t5={clip}", r"text_encoders\.t5 would do nothing: .* text_encoder_2 \(T5EncoderModel\)"),
        (f"text_encoder_2={clip}", r"text_encoders\.text_encoder_2: .*clip_l\.safetensors is not a T5EncoderModel"),
        (f"text_encoder_2={project.model}/text_encoder", "has model_type clip_text_model, and the model's own has t5"),
        ("text_encoder=absent.safetensors", r"text_encoders\.text_encoder: there is no file"),
    ):
        with pytest.raises(UsageError, match=words):
            check(project, f"model.text_encoders.{override}")
    with pytest.raises(UsageError, match=r"lacks its text_encoder_2 .* Set model\.text_encoders\.text_encoder_2"):
        family_of(project, f"model.path={configs_of(project)}").files.fetch("text_encoder_2")


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        (FLUX | {"img_in.weight": (1, 384)}, "takes 384 input channels, not 64. It is an inpainting"),
        (FLUX | {f"double_blocks.{n}.bias": (1,) for n in range(8)}, "has 8 double_blocks, .* Set model.base"),
        ({"label_emb.0.0.weight": (1, 2816), "input_blocks.0.0.weight": (1, 9, 3, 3)}, "takes 9 input channels"),
        ({"txt_in.weight": (1, 3584), "time_text_embed.addition_t_embedding.weight": (2, 4)}, "is a layering model"),
    ],
    ids=["fill", "flex", "sdxl-inpainting", "qwen-image-layered"],
)
def test_a_variant_is_not_taken_for_its_base(tmp_path, shapes, words):
    with pytest.raises(UsageError, match=words):
        detect_base(SingleFile(write_sparse(tmp_path / "model.safetensors", shapes), "model.path"))


def test_a_file_larger_than_the_hosts_memory_is_planned(project):
    shapes = {name: tensor.shape for name, tensor in original_unet(project).items()}
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    file = write_sparse(project.folder / "huge.safetensors", shapes | {"model_ema.all": (memory,)})
    overrides = f"model.path={file}", f"model.base={project.model}"
    assert forecast(project.config(*overrides), 1).samples == 11
    assert not family_of(project, *overrides).components.load("unet").conv_in.weight.any()


def test_a_ztsnr_marker_starts_sampling_at_pure_noise_and_needs_v_prediction(family_project):
    project = family_project("sd1")
    model, _ = project.own_model()
    index = model / "model_index.json"  # SD 1.5's own scheduler cannot rescale
    index.write_text(index.read_text().replace("DDIMScheduler", "PNDMScheduler"))
    marked = original_unet(project) | {"ztsnr": torch.empty(0)}
    with pytest.raises(UsageError, match=r"ztsnr marker\) needs model\.prediction_type v_prediction"):
        check(project, *as_single_file(project, marked, model))
    family = family_of(project, *as_single_file(project, marked | {"v_pred": torch.empty(0)}, model))
    (scheduler := family.components.load_scheduler()).set_timesteps(20)
    assert (scheduler.timesteps[0], scheduler.alphas_cumprod[999]) == (999, 0)


def test_a_replacement_that_holds_only_other_components_is_refused_on_a_host_that_only_trains(project):
    file = written(project, {f"{PREFIX}out.0.weight": torch.zeros(2)})
    with pytest.raises(UsageError, match=r"model\.vae: .*single\.safetensors holds no vae"):
        family_of(project, f"model.vae={file}").files.is_on_disk("vae")
