"""SimpleTuner's models and optimizers, the keys that we refuse or copy, and those that we only list."""

from pathlib import Path

from trainer.commands.importing.keys import Leftovers
from trainer.commands.importing.pairs import ONE, SEVERAL
from trainer.commands.importing.refusals import Job, Refusal, by_model_name, other_than

# By family and flavour. The first is the default, and a flavour that is missing is one that we cannot train.
MODELS = {
    "flux": {
        "krea": "black-forest-labs/FLUX.1-Krea-dev",
        "dev": "black-forest-labs/FLUX.1-dev",
        "schnell": "black-forest-labs/FLUX.1-schnell",
        "kontext": "black-forest-labs/FLUX.1-Kontext-dev",
    },
    "flux2": {
        "klein-9b": "black-forest-labs/FLUX.2-klein-base-9B",
        "klein-4b": "black-forest-labs/FLUX.2-klein-base-4B",
        "dev": "black-forest-labs/FLUX.2-dev",
    },
    "qwen_image": {
        "v2.0": "Qwen/Qwen-Image-2512",
        "v1.0": "Qwen/Qwen-Image",
        "edit-v1": "Qwen/Qwen-Image-Edit",
        "edit-v2": "Qwen/Qwen-Image-Edit-2509",
        "edit-v2+": "Qwen/Qwen-Image-Edit-2509",
        "edit-v3": "Qwen/Qwen-Image-Edit-2511",
    },
    "z_image": {
        "turbo-ostris-v2": "Tongyi-MAI/Z-Image-Turbo",
        "turbo": "Tongyi-MAI/Z-Image-Turbo",
        "base": "Tongyi-MAI/Z-Image",
    },
    "sd3": {"medium": "stabilityai/stable-diffusion-3.5-medium", "large": "stabilityai/stable-diffusion-3.5-large"},
    "sdxl": {"base-1.0": "stabilityai/stable-diffusion-xl-base-1.0"},
    "sd1x": {
        "dreamshaper": "Lykon/dreamshaper-8",
        "1.5": "stable-diffusion-v1-5/stable-diffusion-v1-5",
        "1.4": "CompVis/stable-diffusion-v1-4",
    },
    "sd2x": {"pseudoflex-v2": "bghira/pseudo-flex-v2", "2.1": "stabilityai/stable-diffusion-2-1"},
    "legacy": {},  # older releases' name for SD 1 and 2
}
# By family and flavour, the numbers of references that an editing model takes.
EDITORS = {
    ("flux", "kontext"): ONE,
    ("qwen_image", "edit-v1"): ONE,
    **{("qwen_image", flavour): SEVERAL for flavour in ("edit-v2", "edit-v2+", "edit-v3")},
}
CONTROLNET_FAMILIES = ("flux", "sdxl", "sd1x", "sd2x", "legacy")
FLOW_FAMILIES = ("flux", "flux2", "qwen_image", "z_image", "sd3")
# The default assistant LoRAs, as a repository and a file.
ASSISTANTS = {
    ("flux", "schnell"): ("ostris/FLUX.1-schnell-training-adapter", None),
    ("z_image", "turbo"): ("ostris/zimage_turbo_training_adapter", "zimage_turbo_training_adapter_v1.safetensors"),
    ("z_image", "turbo-ostris-v2"): (
        "ostris/zimage_turbo_training_adapter",
        "zimage_turbo_training_adapter_v2.safetensors",
    ),
}

MODEL_PATHS = "pretrained_model_name_or_path pretrained_transformer_model_name_or_path"
REFUSALS = (
    Refusal(Job.IMAGE_CHANNELS, "control"),
    Refusal(Job.VIDEO, "model_family", "^wan|video"),
    Refusal(Job.FAMILY, "model_family", other_than([*MODELS, *(name.replace("_", "-") for name in MODELS)])),
    Refusal(Job.FAMILY, "model_flavour", "refiner"),
    Refusal(Job.FAMILY, "model_type", "deepfloyd"),
    Refusal(Job.FAMILY, "pixart_sigma kolors smoldit"),
    Refusal(Job.SLIDER, "slider_lora_target"),
    Refusal(Job.DISTILLATION, "distillation_method"),
    *by_model_name(MODEL_PATHS),
)
OTHER_EDITORS = Refusal(Job.FAMILY, "model_flavour", "kontext|edit|i2i")
BACKEND_REFUSALS = (
    Refusal(Job.VIDEO, "dataset_type", "^(video|audio)$"),
    Refusal(Job.GENERATED_REFERENCES, "conditioning", advice="Name a backend of such images in conditioning_data."),
    Refusal(Job.SLIDER, "slider_strength"),
)

# Our optimizer's name, with the weight decay, epsilon and second beta that SimpleTuner defaults to.
OPTIMIZERS = {
    "adamw_bf16": ("adamw", 0.01, 1e-6, 0.999),
    "torch-adamw": ("adamw", 0.01, 1e-8, 0.999),
    "torch-adam": ("adamw", 0.0, 1e-8, 0.999),
    "optimi-adamw": ("adamw", 0.0, 1e-6, 0.99),
    "bnb-adamw": ("adamw", 0.01, 1e-6, 0.999),
    "bnb-adamw-paged": ("adamw", 0.01, 1e-6, 0.999),
    "bnb-adamw8bit": ("adamw8bit", 0.01, 1e-6, 0.999),
    "bnb-adamw8bit-paged": ("adamw8bit", 0.01, 1e-6, 0.999),
    "ao-adamw8bit": ("adamw8bit", 0.01, 1e-6, 0.999),
    "adamw_schedulefree": ("schedulefree", 0.01, 1e-8, 0.999),
}

SAME_MEANING = (
    ("output_dir", Path, None, "output_dir"),
    ("seed", int, None, "seed"),
    ("revision", str, None, "model.revision"),
    ("variant", str, None, "model.variant"),
    ("tokenizer_max_length", int, None, "model.max_tokens"),
    ("gradient_checkpointing", bool, None, "train.gradient_checkpointing"),
    ("caption_dropout_probability", float, 0.1, "captions.dropout"),
    ("aspect_bucket_alignment", int, None, "data.bucket_step"),
)
SAMPLING = (
    ("validation_negative_prompt", str, None, "sample.negative_prompt"),
    ("validation_guidance", float, None, "sample.guidance"),
    ("validation_num_inference_steps", int, None, "sample.steps"),
    ("num_validation_images", int, None, "sample.images"),
)

LEFTOVERS = Leftovers(
    needless={
        "secrets are never copied; log in, or set them in the environment": """
            aws_access_key_id aws_secret_access_key aws_session_token *_api_key *_token""",
        "attention uses torch's fastest kernel": "attention_mechanism fuse_qkv_projections enable_xformers_*",
        "the cache is managed automatically here": """
            cache_dir* vae_cache_* text_cache_* *_embeds vae_batch_size vae_enable_* vae_dtype keep_vae_loaded
            compress_disk_cache skip_file_discovery preserve_data_backend_cache hash_filenames metadata_*
            text_encoder_batch_size write_batch_size read_batch_size image_processing_batch_size""",
        "loading and devices are managed automatically here": """
            offload_during_* quantize_via dataloader_prefetch* *workers *worker_count torch_num_threads
            aws_max_pool_connections gradient_checkpointing_* dynamo_* ema_device base_model_default_dtype
            bypass_mode""",
        "no image is dropped to fill a batch": """
            disable_bucket_pruning allow_dataset_oversubscription aspect_bucket_rounding strict_epoch_limit""",
        "unusable images are skipped and listed, never deleted": "delete_*_images ignore_missing_files",
        "logs go under output_dir": "logging_dir tracker_run_name debug_* print_*",
        "both layouts are exported": "lora_format",
        "not about training": "id i_know_what_i_am_doing _metadata",
    },
    lost={
        "not offered here; `steadytune plan --gpu-memory` suggests other ways to save memory": """
            *_precision quantiz* sdnq_* ramtorch* musubi_* *group_offload* optimizer_*offload*""",
        "lora.dropout drops an adapter's input instead": "*dropout",
        "images are scaled to their bucket whatever their size, and none is filtered out": """
            minimum_* maximum_* target_downsample_size max_upscale_threshold""",
        "every image is used `repeats` times in every epoch": """
            probability max_num_samples start_* end_* data_backend_sampling ignore_epochs""",
        "samples are generated by the stock pipeline, from sample.prompts and `seed`": "validation_* ema_validation",
        "see the validation keys, which hold out a share of the images": "eval* num_eval_images",
        "only the final export is uploaded": "push_checkpoints_to_hub push_to_hub_background publishing_config",
        "see the controlnet keys, and a source's `references` and `mask`": "control* conditioning*",
        "only for video or audio": "video audio* framerate",
        "see the distributed keys, and the launcher": """
            fsdp_* deepspeed_config accelerate_* context_parallel_* num_machines""",
        "the schedules here are constant, linear and cosine, down to 0": "lr_*",
        "see lora.targets; all layers share one factor": "apply_preset",
    },
    neutral={
        **dict.fromkeys(("base_model_precision", *(f"text_encoder_{n}_precision" for n in "1234")), ("no_change",)),
        **dict.fromkeys(("probability", "multiplier", "ema_update_interval", "context_parallel_size"), (1,)),
        **dict.fromkeys(("validation_lycoris_strength", "lr_num_cycles", "num_machines"), (1,)),
        "resume_from_checkpoint": ("latest",),
        "flux_guidance_mode": ("constant",),
        "lora_init_type": ("default",),
        "peft_lora_mode": ("standard",),
        "validation_disable_unconditional": (True,),
        "disable_benchmark": (True,),
    },
)
