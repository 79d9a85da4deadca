"""ai-toolkit's families, and the keys that we refuse, copy or only report."""

from trainer.commands.importing.keys import Leftovers
from trainer.commands.importing.pairs import ONE, OPTIONAL, SEVERAL
from trainer.commands.importing.refusals import NEGATIVE, OFF, Job, Refusal, by_model_name, other_than

# By `model.arch`.
FAMILIES = {
    **dict.fromkeys(("sd1", "sd15", "sd2"), "sd"),
    **dict.fromkeys(("sdxl", "ssd", "vega"), "sdxl"),
    "sd3": "sd3",
    **dict.fromkeys(("flux", "flux_kontext"), "flux"),
    **dict.fromkeys(("flux2", "flux2_klein_4b", "flux2_klein_9b"), "flux2"),
    **dict.fromkeys(("qwen_image", "qwen_image_edit", "qwen_image_edit_plus"), "qwen_image"),
    "zimage": "z_image",
}
UNETS = ("sd", "sdxl")
# By `model.arch`, the numbers of references that an editing model takes, and how ai-toolkit sizes them.
_LIKE_TARGET = (ONE, "scales and crops a reference to its target's size")
_UNLESS_MATCHED = "or to the target's area with match_target_res"
EDITORS = {
    **dict.fromkeys(("flux_kontext", "qwen_image_edit"), _LIKE_TARGET),
    "qwen_image_edit_plus": (SEVERAL, f"scales uncropped references to a megapixel, {_UNLESS_MATCHED}"),
    **{
        arch: (OPTIONAL, f"scales uncropped references to at most a megapixel, {_UNLESS_MATCHED}")
        for arch, family in FAMILIES.items()
        if family == "flux2"
    },
}

JOB_REFUSALS = (Refusal(Job.OTHER, "job", other_than(["extension", "train"])),)
PROCESS_REFUSALS = (
    Refusal(Job.SLIDER, "type", "slider"),
    Refusal(Job.TEXTUAL_INVERSION, "type", "textual_inversion"),
    Refusal(Job.VAE, "type", "^vae$"),
    Refusal(Job.OTHER, "type", other_than(["sd_trainer", "ui_trainer", "diffusion_trainer"])),
    Refusal(Job.TEXTUAL_INVERSION, "embedding decorator"),
    Refusal(Job.DISTILLATION, "do_lorm"),
)
MODEL_REFUSALS = (
    Refusal(Job.VIDEO, "arch", "^(wan|ltx|minimax|ace_step)"),
    Refusal(Job.FAMILY, "arch", other_than(FAMILIES)),
    Refusal(Job.FAMILY, "is_pixart* is_auraflow is_lumina2 refiner_name_or_path"),
    *by_model_name("name_or_path"),
)
FROZEN_DENOISER = Refusal(Job.TEXT_ENCODER_ALONE, "train_unet", OFF)
TRAIN_REFUSALS = (
    Refusal(Job.IMAGE_ADAPTER, "adapter_assist_name_or_path"),
    Refusal(Job.DISTILLATION, "train_turbo"),
    Refusal(Job.DISTILLATION, "loss_type", "mean_flow"),
)
DATASET_REFUSALS = (
    Refusal(Job.RANDOM_REFERENCES, "control_from_same_folder"),
    Refusal(Job.GENERATED_REFERENCES, "controls"),
    Refusal(Job.IMAGE_ADAPTER, "clip_image_path clip_image_from_same_folder"),
    Refusal(Job.INPAINTING, "inpaint_path"),
    Refusal(Job.VIDEO, "num_frames", other_than(["1"])),
    Refusal(Job.VIDEO, "auto_frame_count"),
    Refusal(Job.SLIDER, "unconditional_path"),
    Refusal(Job.SLIDER, "network_weight", NEGATIVE),
)

SAME_MEANING = (
    ("gradient_checkpointing", bool, True, "train.gradient_checkpointing"),
    ("max_grad_norm", float, None, "train.max_grad_norm"),
)

LEFTOVERS = Leftovers(
    needless={
        "attention uses torch's fastest kernel": "xformers sdp attention_backend",
        "latents and captions are always cached": "cache_* unload_text_encoder",
        "the text encoders are not loaded during training here": """
            quantize_te qtype_te text_encoder_bits layer_offloading_text_encoder_percent""",
        "loading and devices are managed automatically here": """
            device *_device dtype *_dtype low_vram num_workers prefetch_factor fast_image_size *compile*""",
        "detected from the model": "arch is_v2 is_v3 is_xl is_flux is_ssd is_vega",
        "both layouts are exported": "save_format old_lokr_format",
        "logs go under output_dir": "sqlite_db_path performance_log_every use_ui_logger verbose run_name debug",
        "ai-toolkit trains everything at `lr`": "unet_lr text_encoder_lr refiner_lr embedding_lr adapter_lr",
        "only for video, or for a model with two denoisers": """
            num_frames fps shrink_video_to_frames do_i2v do_audio audio_* switch_boundary_every train_refiner""",
        "only a setting of another key, which is reported": """
            *_preservation_multiplier *_preservation_class differential_guidance_scale guidance_loss_*""",
        "not about training": "job type meta format force_first_sample",
    },
    lost={
        "not offered here; `steadytune plan --gpu-memory` suggests other ways to save memory": """
            split_model_* *paramiter_swapping* quantize_kwargs accuracy_recovery_adapter""",
        "text encoders are trained only as a LoRA of SD or SDXL": "train_text_encoder",
        "lora.dropout drops an adapter's input instead": "dropout rank_dropout module_dropout",
        "see lora.targets; a full fine-tune trains every layer": "*_if_contains all_layers",
        "samples take their seeds from `seed`": "seed walk_seed",
        "samples use the model's own scheduler": "sampler",
        "samples begin before the first step here": "skip_first_sample sample_start_step first_sample",
        "the base model's prediction is not a target here; see regularisation sources": """
            *_preservation inverted_mask_prior prior_reg do_*guidance* do_prior_divergence""",
        "see the timesteps keys": "content_or_style*",
        "the only weighting here is loss.min_snr_gamma, for SD and SDXL": "*snr_g*",
        "images are not altered in this way here": "augment* flip_y random_scale scale",
        "data.background fills the transparent pixels of images and references alike": "control_transparent_color",
        "what a mask leaves out has no weight here": "mask_min_value",
        "see the captions keys, which have nothing like it": "random_triggers* replacements *short*captions*",
        "see the validation keys, which hold out a share of the images": "validation_config",
        "merge that LoRA into the model first": "lora_path",
    },
    neutral={
        **dict.fromkeys(("train_unet", "use_text_encoder_1", "use_text_encoder_2"), (True,)),
        **dict.fromkeys(("network_weight", "network_multiplier", "scale", "cfg_scale", "reg_weight"), (1,)),
        "num_controls_from_same_folder": (1,),
        "content_or_style": ("balanced",),
        "loss_target": ("noise",),
        "sampler": ("flowmatch",),
    },
)
