"""A tiny random model of each family's real architecture."""

import inspect
import json
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.seams import is_testing_weights
from trainer.demo.model import (
    build_clip_tokenizer,
    build_t5,
    build_tiny_flux1,
    build_tiny_kontext,
    build_tiny_sdxl,
    build_vae,
    clip_config,
)
from trainer.demo.motion import build_tiny_wan
from trainer.families.loading.processor import StillsProcessor

WORDS = ["photo"]
CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content if m.content is string else m.content[0].text }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}{% if enable_thinking is false %}<no>{% endif %}"
)
LANGUAGE = {
    "vocab_size": 260,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


VISION_MARKS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def chat_tokenizer():
    vocabulary = {letter: number for number, letter in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    return transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=CHAT)


def qwen3(layers):
    return transformers.Qwen3Config(**LANGUAGE, head_dim=8, num_hidden_layers=layers)


def flow(**settings):
    return diffusers.FlowMatchEulerDiscreteScheduler(**settings)


def sd(version):
    tokenizer = build_clip_tokenizer(WORDS)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D" if version == 2 else "UpBlock2D"),  # many tests use SD 1
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=32,
        use_linear_projection=version == 2,
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction" if version == 2 else "epsilon",
        clip_sample=False,
        steps_offset=1,
    )
    encoder = transformers.CLIPTextModel(clip_config(tokenizer))
    return diffusers.StableDiffusionPipeline(
        build_vae(), encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def sdxl():
    """With encoders of unequal width, by which diffusers tells them apart in a single file."""
    pipeline = build_tiny_sdxl(WORDS)
    pipeline.text_encoder = transformers.CLIPTextModel(clip_config(pipeline.tokenizer, 16))
    pipeline.unet = diffusers.UNet2DConditionModel.from_config(pipeline.unet.config, cross_attention_dim=48)
    pipeline.scheduler.register_to_config(prediction_type="epsilon")
    return pipeline


def smallest_sdxl():
    """For the tests that are not about a family. A run's time goes by its layers, so it has only two blocks."""
    pipeline = build_tiny_sdxl(WORDS)
    smaller = {"block_out_channels": (16, 32), "attention_head_dim": (2, 2), "up_block_types": ("UpBlock2D",) * 2}
    pipeline.unet = diffusers.UNet2DConditionModel.from_config(pipeline.unet.config, **smaller)
    pipeline.scheduler.register_to_config(prediction_type="epsilon")  # as the real one does
    return pipeline


def sd3():
    tokenizer, (t5_tokenizer, t5) = build_clip_tokenizer(WORDS), build_t5(WORDS, 48)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=48,
        caption_projection_dim=16,
        pooled_projection_dim=40,
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    first, second = (transformers.CLIPTextModelWithProjection(clip_config(tokenizer, width)) for width in (16, 24))
    vae = build_vae(shift_factor=0.06, scaling_factor=1.5)
    return diffusers.StableDiffusion3Pipeline(
        transformer, flow(shift=3), vae, first, tokenizer, second, tokenizer, t5, t5_tokenizer
    )


def flux2(*, klein):
    vae = build_vae("AutoencoderKLFlux2", latent_channels=4)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        axes_dims_rope=(2, 2, 2, 2),
        joint_attention_dim=24,
        guidance_embeds=not klein,
    )
    if klein:
        kind, encoder = diffusers.Flux2KleinPipeline, transformers.Qwen3ForCausalLM(qwen3(28))
    else:
        text = transformers.MistralConfig(**LANGUAGE, head_dim=8, num_hidden_layers=31, sliding_window=None)
        vision = transformers.PixtralVisionConfig(
            hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16
        )
        config = transformers.Mistral3Config(text_config=text, vision_config=vision)
        kind, encoder = diffusers.Flux2Pipeline, transformers.Mistral3ForConditionalGeneration(config)
    return kind(flow(use_dynamic_shifting=True), vae, encoder, chat_tokenizer(), transformer)


def z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=24,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=8,
        axes_dims=[4, 4, 4],
    )
    vae = build_vae(shift_factor=0.1, scaling_factor=0.36)
    return diffusers.ZImagePipeline(
        flow(shift=6), vae, transformers.Qwen3Model(qwen3(3)), chat_tokenizer(), transformer
    )


def qwen_image():
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 1, 2],
        num_res_blocks=1,
        temperal_downsample=[False, True],
        latents_mean=[0.5, -1, 0, 2],
        latents_std=[2, 0.5, 1, 3],
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        axes_dims_rope=(4, 2, 2),
        joint_attention_dim=8,
    )
    for block in transformer.transformer_blocks:  # or the caption would hardly show in an image
        block.img_mod[1].bias.data += 3
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE | {"num_hidden_layers": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8},
    )
    scheduler = flow(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192)
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return diffusers.QwenImagePipeline(scheduler, vae, encoder, chat_tokenizer(), transformer)


def qwen_edit(kind, **transformer):
    parts, tokenizer = qwen_image().components, chat_tokenizer()
    tokenizer.add_tokens(list(VISION_MARKS.values()), special_tokens=True)
    config = parts["text_encoder"].config
    config.update({key: tokenizer.convert_tokens_to_ids(mark) for key, mark in VISION_MARKS.items()})
    config.text_config.vocab_size = len(tokenizer)
    state = parts["transformer"].state_dict()
    parts["transformer"] = type(parts["transformer"]).from_config(dict(parts["transformer"].config), **transformer)
    parts["transformer"].load_state_dict(state)
    parts |= {"tokenizer": tokenizer, "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config)}
    return kind(**parts, processor=StillsProcessor(transformers.Qwen2VLImageProcessorPil(), tokenizer))


BUILDERS = {
    "flux1-dev": partial(build_tiny_flux1, WORDS, width=32),
    "flux1-schnell": partial(build_tiny_flux1, WORDS, width=32, guidance_embeds=False),
    "flux2-dev": partial(flux2, klein=False),
    "flux2-klein": partial(flux2, klein=True),
    "qwen-image": qwen_image,
    "sd1": partial(sd, 1),
    "sd2": partial(sd, 2),
    "sd3": sd3,
    "sdxl": sdxl,
    "z-image": z_image,
}


class Paired(NamedTuple):
    build: Callable
    references: int
    settings: tuple[str, ...] = ()


SMALL_REFERENCES = ("model.reference_resolution=64",)
EDITORS = {
    "kontext": Paired(partial(build_tiny_kontext, WORDS, width=32), 1, SMALL_REFERENCES),
    "flux2-edit": Paired(BUILDERS["flux2-dev"], 1),
    "klein-edit": Paired(BUILDERS["flux2-klein"], 2),
    "qwen-edit": Paired(partial(qwen_edit, diffusers.QwenImageEditPipeline), 1, SMALL_REFERENCES),
    "qwen-edit-plus": Paired(partial(qwen_edit, diffusers.QwenImageEditPlusPipeline), 1, SMALL_REFERENCES),
    "qwen-edit-2511": Paired(
        partial(qwen_edit, diffusers.QwenImageEditPlusPipeline, zero_cond_t=True), 2, SMALL_REFERENCES
    ),
}
CONTROLLED = {
    f"{name}-controlnet": Paired(BUILDERS[name], 1, ("method=controlnet",)) for name in ("sd1", "sdxl", "flux1-dev")
}
PAIRED = EDITORS | CONTROLLED


def wan(*, i2v=False, clip=False, boundary=None, small=False):
    """`small` is the 5B model, whose VAE packs 2 x 2 pixels."""
    parts = build_tiny_wan(WORDS, width=32).components
    denoiser, settings = parts["transformer"].config, {"in_channels": 12} if i2v else {}
    if clip:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
        config = transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=8, projection_dim=8)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(config)
        parts["image_processor"] = transformers.CLIPImageProcessorPil(
            size={"height": 16, "width": 16}, do_center_crop=False
        )
        settings |= {"image_dim": 8, "added_kv_proj_dim": 32}
    if small:
        packed = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "dim_mult": [1, 1, 1]}
        parts["vae"] = diffusers.AutoencoderKLWan.from_config(
            dict(parts["vae"].config), **packed, scale_factor_spatial=8
        )
    for name in ("transformer", "transformer_2")[: 1 + bool(boundary)]:
        parts[name] = diffusers.WanTransformer3DModel.from_config(dict(denoiser), **settings)
    kind = diffusers.WanImageToVideoPipeline if i2v else diffusers.WanPipeline
    return kind(**parts, boundary_ratio=boundary, expand_timesteps=small)


class Video(NamedTuple):
    build: Callable
    settings: tuple[str, ...] = ()
    has_first_frame: bool = False


VIDEO = {
    "wan21": Video(wan),
    "wan21-i2v": Video(partial(wan, i2v=True, clip=True), (), True),
    "wan22-high": Video(partial(wan, boundary=0.875), ("model.expert=high",)),
    "wan22-low": Video(partial(wan, boundary=0.875), ("model.expert=low",)),
    "wan22-i2v-low": Video(partial(wan, i2v=True, boundary=0.9), ("model.expert=low",), True),
    "wan5b": Video(partial(wan, small=True)),
    "wan5b-i2v": Video(partial(wan, small=True), ("model.image_to_video=true",), True),
}


def krea2():
    parts = qwen_image().components
    # With these, the template's start has 34 tokens and its end 5, as the pipeline takes for granted.
    task = "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of "
    parts["tokenizer"].add_tokens(
        ["<|im_start|>", "<|im_end|>", "assistant", f"{task}the objects and background:"[:-17]]
    )
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e6}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 8, "num_position_embeddings": 4}
    config = transformers.Qwen3VLConfig(
        text_config=LANGUAGE | {"vocab_size": 270, "num_hidden_layers": 3, "head_dim": 8, "rope_parameters": rope},
        vision_config={"depth": 1, "num_heads": 1, "deepstack_visual_indexes": [], **sizes},
    )
    text = {"hidden_dim": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 8}
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        intermediate_size=16,
        timestep_embed_dim=8,
        num_text_layers=2,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 2, 2),
        **{f"text_{name}": value for name, value in text.items()},
    )
    for block in transformer.transformer_blocks:  # whose gates start near zero
        block.scale_shift_table.data += 2
    scheduler, encoder = flow(use_dynamic_shifting=True, max_image_seq_len=6400), transformers.Qwen3VLModel(config)
    return diffusers.Krea2Pipeline(scheduler, parts["vae"], encoder, parts["tokenizer"], transformer, (1, 2))


def chroma():
    tokenizer, encoder = build_t5(WORDS, 16)
    transformer = diffusers.ChromaTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(4, 2, 2),
        approximator_num_channels=16,
        approximator_hidden_dim=16,
        approximator_layers=1,
    )
    return diffusers.ChromaPipeline(flow(shift=3), build_vae(shift_factor=0.1), encoder, tokenizer, transformer)


def anima():
    shapes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2, "mlp_ratio": 1, "adaln_lora_dim": 4}
    t5_tokenizer, _ = build_t5(WORDS, 8)
    pipeline = diffusers.AnimaModularPipeline()
    pipeline.update_components(
        transformer=diffusers.CosmosTransformer3DModel(4, 4, **shapes, text_embed_dim=8, extra_pos_embed_type=None),
        text_conditioner=diffusers.AnimaTextConditioner(8, 8, 8, 1, 1, target_vocab_size=len(t5_tokenizer)),
        text_encoder=transformers.Qwen3Model(qwen3(1)),
        tokenizer=chat_tokenizer(),
        t5_tokenizer=t5_tokenizer,
        vae=qwen_image().vae,
        scheduler=flow(shift=3),
    )
    return pipeline


PLUGGED = {"anima": anima, "chroma": chroma, "krea2": krea2}


def save_model(name, folder):
    torch.manual_seed(0)
    ((BUILDERS | PLUGGED).get(name) or (PAIRED | VIDEO)[name].build)().save_pretrained(str(folder))
    if name == "anima":
        return folder
    index = json.loads((folder / "model_index.json").read_text())
    if "processor" in index:  # as the published folders name it
        (folder / "model_index.json").write_text(
            json.dumps(index | {"processor": ["transformers", "Qwen2VLProcessor"]})
        )
    return folder


def stock(path):
    """Qwen's own processor cannot be loaded without torchvision."""
    processor = Path(path, "processor")
    parts = {"processor": StillsProcessor.from_pretrained(processor)} if processor.exists() else {}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(path, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


class Call(NamedTuple):
    denoiser: torch.nn.Module
    args: tuple
    kwargs: dict

    @property
    def inputs(self):
        """By name, without the options that are not in use."""
        named = inspect.signature(self.denoiser.forward).bind(*self.args, **self.kwargs).arguments
        return {name: value for name, value in named.items() if not isinstance(value, dict | None) or value}

    @torch.no_grad()
    def replay(self, denoiser=None):
        return (denoiser or self.denoiser)(*self.args, **self.kwargs)[0]


@contextmanager
def denoiser_calls(kinds=("Transformer2DModel", "Transformer3DModel", "UNet2DConditionModel")):
    calls = []

    def record(module, args, kwargs, _output):
        if is_testing_weights():
            return
        if type(module).__name__.endswith(kinds) and hasattr(module, "add_adapter") and module.device.type != "meta":
            calls.append(Call(module, args, kwargs))

    with torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True):
        yield calls
