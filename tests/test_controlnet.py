"""`method: controlnet`, against diffusers' ControlNets and their pipelines."""

from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import trainer
from tests.models import CONTROLLED, denoiser_calls, denoiser_of, stock
from tests.projects import assert_identical_runs, photo, resumed_copy, saved, write_files
from tests.test_sampling import TRAINED, same
from trainer import UsageError
from trainer.commands.plan import forecast
from trainer.families import open_family
from trainer.model.networks import Networks

every_model = pytest.mark.parametrize("name", CONTROLLED)
FLUX = "flux1-dev-controlnet"
PIPELINES = {
    "sd1-controlnet": diffusers.StableDiffusionControlNetPipeline,
    "sdxl-controlnet": diffusers.StableDiffusionXLControlNetPipeline,
    FLUX: diffusers.FluxControlNetPipeline,
}


def new_controlnet(name, pipeline, **changes):
    if name != FLUX:
        return diffusers.ControlNetModel.from_unet(pipeline.unet, conditioning_embedding_out_channels=(16, 32, 96))
    model = diffusers.FluxControlNetModel.from_transformer(pipeline.transformer, 1, 2, 16, 2)
    return type(model).from_config(model.config, **changes) if changes else model


def existing(project, name, **changes):
    """A ControlNet that has an effect, and the override that starts from it."""
    torch.manual_seed(0)
    model = new_controlnet(name, stock(project.model), **changes)
    for weight in (weight for weight in model.parameters() if not weight.any()):
        torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(project.folder / "existing")
    return model, f"controlnet.init_from={project.folder / 'existing'}"


def generate(project, name, controlnet, condition, **options):
    pipeline = PIPELINES[name].from_pretrained(project.model, controlnet=controlnet)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(**{"control_image" if name == FLUX else "image": condition}, **options).images[0]


@every_model
def test_a_new_controlnet_is_diffusers_own_and_follows_the_seed(family_project, name):
    project = family_project(name)
    theirs = new_controlnet(name, stock(project.model)).state_dict()
    first, again, other = (open_family(project.config(f"seed={s}")).components.load("controlnet") for s in (1, 1, 2))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert {key: t.shape for key, t in first.state_dict().items()} == {key: t.shape for key, t in theirs.items()}
    for key, tensor in first.state_dict().items():
        is_random = key.startswith("controlnet_cond_embedding") and "conv_out" not in key
        assert torch.equal(tensor, theirs[key]) == torch.equal(tensor, other.state_dict()[key]) == (not is_random), key


@every_model
def test_both_networks_inputs_equal_the_pipelines(family_project, name, monkeypatch):
    project, condition = family_project(name), photo(1, (85, 50))
    write_files(project.folder / "data", {"a.txt": "a cat"})
    photo(0, (40, 24)).save(project.folder / "data/a.png")
    condition.save(project.folder / "data/a_depth.png")
    controlnet, start = existing(project, name)
    source = f"data.sources.0={{path: {project.folder}/data, references: depth}}"
    kinds = ("ControlNetModel", "Transformer2DModel", "UNet2DConditionModel")
    with denoiser_calls(kinds) as ours:
        project.train(source, start, "cache.name=one", "train={steps: 1, batch_size: 1, gradient_checkpointing: false}")

    # Training takes the mode of FLUX.1's encoded condition, and the pipeline a sample.
    monkeypatch.setattr(
        "diffusers.models.autoencoders.vae.DiagonalGaussianDistribution.sample", lambda self, _: self.mean
    )
    (latent,) = {"sample", "hidden_states"} & set(ours[-1].inputs)
    own = {latent: ours[-1].inputs[latent], "timestep": ours[-1].inputs["timestep"]}

    def with_our_noise(module, args, kwargs):
        return ((*own.values(), *args[2:]), kwargs) if args else (args, kwargs | own)

    controlnet.register_forward_pre_hook(with_our_noise, with_kwargs=True)
    with denoiser_calls(kinds) as theirs:
        generate(
            project,
            name,
            controlnet,
            condition,
            prompt="a cat",
            height=24,
            width=40,
            num_inference_steps=1,
            guidance_scale=1,
        )
    for call, wanted in zip(ours[-2:], theirs, strict=True):
        actual, expected = call.inputs, wanted.inputs | own
        assert (expected.pop("conditioning_scale", 1), expected.pop("guess_mode", False)) == (1, False)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
    residuals = next(value for key, value in actual.items() if key.startswith(("down_block", "controlnet_block")))
    assert all(residual.any() for residual in residuals)


@pytest.mark.quick_cases(1)
@every_model
def test_the_export_the_card_and_the_samples_are_the_stock_pipelines(family_project, name, monkeypatch):
    project = family_project(name)
    (file,) = project.config().sample.references
    settings = (*TRAINED, "optimizer.lr=0.01", f"sample={{prompts: [a dog], every: 2, steps: 2, references: {file}}}")
    with denoiser_calls(("ControlNetModel",)) as calls:
        output = project.train(*settings)
    assert {key.partition(".")[0] for key in saved(output, 2)} == {"controlnet"}
    assert sorted(path.name for path in (output / "export").iterdir()) == ["README.md", "controlnet"]

    monkeypatch.chdir(output / "export")
    Path("model").symlink_to(project.model)
    exec(Path("README.md").read_text().split("```python")[1].split("```")[0], found := {})
    assert type(found["pipeline"]) is PIPELINES[name]
    assert str(project.model.parent) not in Path("controlnet/config.json").read_text()
    assert calls[-1].replay()[-1].any()
    torch.testing.assert_close(calls[-1].replay(found["controlnet"]), calls[-1].replay())

    options = {"prompt": "a dog", "height": 24, "width": 40, "num_inference_steps": 2}
    noise = torch.Generator().manual_seed(0)
    expected = generate(project, name, found["controlnet"], Image.open(file), generator=noise, **options)
    later = [
        trainer.sample(project.config(*settings), checkpoint=named, out=project.folder / str(number)).images[0].file
        for number, named in enumerate((None, output / "export/controlnet", "base"))
    ]
    files = (*output.glob("samples/step-2/*"), *later)
    assert [same(Image.open(file), expected) for file in files] == [True, True, True, False]


@pytest.mark.quick_cases(1)
@every_model
def test_a_resume_is_exact_and_plan_counts_both_networks(family_project, name):
    project = family_project(name)
    settings = ("train.steps=3", "train.global_batch_size=4", "checkpoint.every=1", "train.gradient_checkpointing=true")
    whole = project.train(*settings, "validation.split=0.1")
    resumed = project.train(*settings, "validation.split=0.1", into=resumed_copy(whole, 1).name, preprocess=False)
    assert_identical_runs(resumed, whole, 3)
    memory, trained = forecast(project.config("train.precision=fp32"), 1).memory, saved(whole, 3).values()
    assert memory.trained_weights == sum(tensor.numel() for tensor in trained)
    assert memory.weight_bytes == 4 * (memory.trained_weights + denoiser_of(stock(project.model)).num_parameters())
    with pytest.raises(UsageError, match=r"controlnet\.init_from was None"):
        project.train(*settings, existing(project, name)[1])


@pytest.mark.parametrize(
    ("denoiser", "own"),
    [
        ((5, 5), {"num_layers": 4, "num_single_layers": 4}),
        ((5, 1), {"num_layers": 4, "num_single_layers": 0}),
        ((2, 1), {"num_layers": 3, "num_single_layers": 0, "conditioning_embedding_channels": 16}),
        ((1, 2), {"num_layers": 1, "num_single_layers": 1, "guidance_embeds": False}),
    ],
)
def test_flux_trains_just_the_weights_whose_residuals_the_denoiser_reads(family_project, denoiser, own):
    """Any other would leave DDP waiting for its gradient."""
    project = family_project(FLUX)
    model, override = project.own_model()
    transformer = stock(model).transformer
    depths = dict(zip(("num_layers", "num_single_layers"), denoiser, strict=True))
    type(transformer).from_config(transformer.config, **depths).save_pretrained(model / "transformer")
    config = project.config(override, existing(project, FLUX, **own)[1])
    family = open_family(config)
    networks = Networks(family, config, {}, family.components.load)
    trained = {name for name, weight in networks.named_parameters() if weight.requires_grad}
    networks.controlnet.requires_grad_()
    # The encoder of a condition's pixels halves them three times, as the real VAE does.
    shapes = family.reference.shapes({"reference_1": (32, 32)}) | family.text.shapes({})
    rows = {name: torch.rand(1, *shape) for name, shape in shapes.items()}
    inputs = {family.reference.name: rows, "text": rows}
    family.denoise(networks.models, torch.randn(1, 4, 8, 8), torch.rand(1), inputs).sum().backward()
    assert trained == {name for name, weight in networks.named_parameters() if weight.grad is not None}


def test_an_existing_controlnet_is_exported_whole_on_a_quantised_denoiser(family_project):
    project = family_project(FLUX)
    model, start = existing(project, FLUX, num_single_layers=0)
    output = project.train(start, "train.steps=1", "optimizer.lr=1e-9", "train.quantise=int8")
    exported = load_file(output / "export/controlnet/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()))
    assert len(saved(output, 1)) < len(exported)


def test_a_condition_of_another_shape_is_skipped(family_project, references):
    project = family_project("sd1-controlnet")
    result = project.preprocess(f"data.sources.0.references={references[1]}", "data.max_skipped=1", "cache.name=odd")
    assert (result.samples, len(result.skipped)) == (2, 9)
    assert "01.png cannot be used: it has another shape, 64 x 96" in result.skipped[0].reason


def test_what_a_controlnet_cannot_do_is_refused(family_project):
    project, flux, plain = family_project("sd1-controlnet"), family_project(FLUX), family_project("sd1")
    plain.preprocess()
    refusals = [
        (project, existing(family_project("sdxl-controlnet"), "sdxl-controlnet")[1], "It is another model's"),
        (project, existing(flux, FLUX, num_mode=3)[1], "is a FluxControlNetModel, and sd takes a ControlNetModel"),
        (flux, existing(flux, FLUX, num_mode=3)[1], "takes a mode"),
        (project, "controlnet.init_from=canny.safetensors", "has no config"),
        (project, "controlnet.layers=2", "controlnet.layers is for FLUX.1"),
        (project, "export.merged=true", "not for a ControlNet"),
        (project, "data.sources.0.references=[]", "a ControlNet learns from pairs"),
        (plain, "controlnet.layers=2", "need method controlnet"),
    ]
    for own, setting, words in refusals:
        with pytest.raises(UsageError, match=words):
            own.train(setting)
    with pytest.raises(UsageError, match="samples without a condition"):
        plain.train("method=controlnet", "data.sources=[]", preprocess=False)
    with pytest.raises(UsageError, match="no format `lora`"):
        trainer.export_checkpoint(project.config(), checkpoint="base", formats=["lora"])
