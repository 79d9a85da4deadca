"""Models as people download them: single files, and VAEs apart."""

import json
import re
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import trainer
from tests.model_files import PREFIX, configs_of, opened, under, weights_of
from tests.models import stock
from tests.processes import started_ranks
from tests.projects import assert_identical_runs, edit_weights, sets, write_files
from trainer.families import detect_base, open_family
from trainer.families.loading import conversion
from trainer.families.loading.single_file import SingleFile

SHORT = ("train.steps=1", "train.global_batch_size=2")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["sd2", "sdxl"])
def test_a_single_file_trains_as_its_folder_does_and_is_unpacked_once(family_project, name):
    project = family_project(name)
    (file,) = trainer.export_checkpoint(project.config(), checkpoint="base", formats=["single-file"])
    base = configs_of(project)
    scheduler = base / "scheduler/scheduler_config.json"  # only the file says that SD 2 predicts v
    scheduler.write_text(json.dumps(json.loads(scheduler.read_text()) | {"prediction_type": "epsilon"}))
    single = (*SHORT, f"model.path={file}", f"model.base={base}", f"cache.path={project.folder}/own")
    if name == "sdxl":
        with started_ranks(project.file, "--phase", "preprocess", *sets(*single), ranks=2) as jobs:
            log = "".join(job.finish().log for job in jobs)
        assert sorted(re.findall(r"Unpacking the (\w+)", log)) == ["text_encoder", "text_encoder_2", "vae"]
        shutil.rmtree(project.folder / "own")
    assert_identical_runs(
        project.train(*single, into="single"), project.train(*SHORT, f"cache.path={project.folder}/b"), 1
    )


def test_z_images_original_layout_is_converted_and_the_base_gives_the_rest(family_project):
    project = family_project("z-image")
    expected, original = weights_of(project.model / "transformer"), {}
    for name, tensor in expected.items():
        if ".to_q." in name:
            original[name.replace("to_q", "qkv")] = torch.cat(
                [expected[name.replace("to_q", f"to_{x}")] for x in "qkv"]
            )
        elif ".to_k." not in name and ".to_v." not in name:
            name = re.sub(r"^all_(\w+)\.2-1", r"\1", name).replace("to_out.0", "out")
            original[re.sub(r"norm_([qk])", r"\1_norm", name)] = tensor
    family = opened(project, original)
    torch.testing.assert_close(family.components.load("transformer").state_dict(), expected, rtol=0, atol=0)
    assert family.files.fetch("vae")[0].parent == project.model / "vae"

    del original["layers.0.feed_forward.w1.weight"]
    with pytest.raises(trainer.UsageError, match=r"single\.safetensors is not a ZImageTransformer2DModel"):
        opened(project, original).components.load("transformer")


def test_an_all_in_one_file_in_fp8_gives_every_component(family_project):
    project = family_project("flux1-dev")
    pipeline, transformer = stock(project.model), weights_of(project.model / "transformer")
    tensors = under(PREFIX, {name: tensor.to(torch.float8_e4m3fn) for name, tensor in transformer.items()})
    tensors |= conversion.clip_layout(pipeline.text_encoder.state_dict(), "text_encoders.clip_l.transformer.")
    tensors |= under("text_encoders.t5xxl.transformer.", weights_of(project.model / "text_encoder_2"))
    tensors |= {
        name.replace("first_stage_model", "vae"): t
        for name, t in conversion.vae_layout(pipeline.vae.state_dict()).items()
    }
    family = opened(project, tensors, configs_of(project))
    for name in ("vae", "text_encoder", "text_encoder_2"):
        torch.testing.assert_close(
            family.components.load(name).state_dict(), getattr(pipeline, name).state_dict(), rtol=0, atol=0
        )
    expected = {name: tensors[PREFIX + name].bfloat16() for name in transformer}
    torch.testing.assert_close(family.components.load("transformer").state_dict(), expected, rtol=0, atol=0)


def test_a_file_that_cannot_be_trained_is_refused_with_the_reason(family_project):
    project = family_project("qwen-image")
    whole, one = weights_of(project.model / "transformer"), torch.ones(1)
    further = {name.replace("blocks.1", "blocks.2"): t.clone() for name, t in whole.items() if "blocks.1" in name}
    for tensors, words in (
        (whole | {"img_in.scale_weight": one}, "is quantised"),
        (whole | {"edm_mean": one}, "EDM schedule"),
        (whole | further, r"no place for: transformer_blocks\.2\."),
        ({"transformer.img_in.lora_A.weight": one}, r"lora\.init_from"),
    ):
        with pytest.raises(trainer.UsageError, match=words):
            opened(project, tensors).components.load("transformer")

    (project.folder / "cut.safetensors").write_bytes((project.folder / "single.safetensors").read_bytes()[:-1])
    (project.folder / "old.ckpt").touch()
    (project.folder / "model_index.json").write_text('{"_class_name": "KandinskyPipeline"}')
    for path, words in (
        ("cut.safetensors", "download complete"),
        ("absent.safetensors", "there is no file"),
        ("old.ckpt", "never opened"),
        ("", r"is a KandinskyPipeline\. The supported families are ddpm .* z-image"),
    ):
        with pytest.raises(trainer.UsageError, match=words):
            open_family(project.config(f"model.path={project.folder / path}"))


@pytest.mark.parametrize(
    ("widths", "outcome"),
    [
        ({"vector_in.in_layer.weight": 768, "guidance_in.in_layer.weight": 256, "txt_in.weight": 4096}, "FLUX.1-dev"),
        ({"vector_in.in_layer.weight": 768, "txt_in.weight": 4096}, "FLUX.1-schnell"),
        ({"guidance_in.in_layer.weight": 256, "txt_in.weight": 15360}, "FLUX.2-dev"),
        ({"txt_in.weight": 7680}, "family flux2-klein"),
        ({"txt_in.weight": 3584, "txt_norm.weight": 3584}, "Qwen-Image"),
        ({f"joint_blocks.0.x_block.attn{n}.qkv.weight": 1536 for n in ("", 2)}, "3.5-medium"),
        ({"label_emb.0.0.weight": 2816}, "xl-base"),
        ({"input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight": 768}, "v1-5"),
        ({"input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight": 1024}, "family sd, but not clear which"),
        ({"cap_embedder.1.weight": 2560}, "Set model.base"),
        ({"label_emb.0.0.weight": 2560}, "supported families are"),
    ],
)
def test_a_files_base_is_told_from_its_shapes(tmp_path, widths, outcome):
    for prefix in ("", PREFIX):
        save_file({prefix + name: torch.empty(1, width) for name, width in widths.items()}, file := tmp_path / "model")
        try:
            found = detect_base(SingleFile(file, "model.path"))
        except trainer.UsageError as error:
            found = str(error)
        assert outcome in found


def test_another_vae_costs_the_latents_only_and_goes_into_the_export(family_project):
    project, own = family_project("sd1"), "cache.name=vae"
    project.preprocess(own)
    vae = shutil.copytree(project.model / "vae", project.folder / "vae")
    edit_weights(vae, lambda tensors: tensors["encoder.conv_in.bias"].add_(1))
    (vae / "sdxl_vae.safetensors").write_bytes(b"a repository's other layout")
    assert project.encodes(own, f"model.vae={vae}") == (11, 0)
    from_folder = project.samples(own)["01.png"][1].inputs["latent"]

    file = project.folder / "vae.safetensors"
    original = conversion.vae_layout(load_file(vae / "diffusion_pytorch_model.safetensors"))
    save_file({name.partition(".")[2]: tensor for name, tensor in original.items()}, file)
    exported = stock(project.train(*SHORT, own, f"model.vae={file}", "export.merged=true") / "export/pipeline").vae
    torch.testing.assert_close(project.samples(own)["01.png"][1].inputs["latent"], from_folder)
    assert torch.equal(exported.encoder.conv_in.bias, original["first_stage_model.encoder.conv_in.bias"])

    file.unlink()
    project.train(*SHORT, own, f"model.vae={file}", into="without", preprocess=False)
    older = {key: value for key, value in json.loads((vae / "config.json").read_text()).items() if "scal" not in key}
    (vae / "config.json").write_text(json.dumps(older))
    with pytest.raises(trainer.UsageError, match=r"model\.vae: .* has scaling_factor 0\.18215, .* 1\.5"):
        family_project("sd3").preprocess(f"model.vae={vae}")
    with pytest.raises(trainer.UsageError, match=r"model\.vae: .* is not a AutoencoderKL"):
        project.preprocess(f"model.vae={project.model}/unet/diffusion_pytorch_model.safetensors")


def test_a_folder_that_is_quantised_already_is_refused(project):
    model, override = project.own_model()
    file = model / "text_encoder/config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "bitsandbytes"}})
    )
    with pytest.raises(trainer.UsageError, match=r"text_encoder is quantised\. Use the original"):
        project.preprocess(override)


def test_a_model_opens_offline_from_an_older_clients_read_only_downloads(project, monkeypatch):
    repository, commit = project.folder / "hub/models--someone--model", "a" * 40
    shutil.copytree(project.model, repository / "snapshots" / commit)
    write_files(repository, {"refs/main": commit})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(project.file))  # nothing can be written below a file
    assert project.encodes("model.path=someone/model") == (11, 5)
