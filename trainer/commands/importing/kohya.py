"""kohya's sd-scripts. The defaults in this table are those of its argument parsers."""

import re
from pathlib import Path

from trainer.base.errors import UsageError
from trainer.commands.importing.common_data import epochs_as_steps
from trainer.commands.importing.common_training import (
    ATTENTION,
    CONTEXT_ATTENTION,
    TIMESTEPS,
    UNET_TRANSFORMERS,
    TextEncoderFile,
    check_fixed_optimizer_options,
    precision,
    put_convolutions,
    put_loss,
    put_lycoris,
    put_optimizer,
    put_rank,
    put_save_interval,
    put_schedule,
    put_trackers,
    put_upload,
    put_warmup_share,
)
from trainer.commands.importing.draft import Draft, Rule
from trainer.commands.importing.files import ForeignFile, any_match
from trainer.commands.importing.keys import (
    ForeignKey,
    KeyReasons,
    KeySection,
    as_list,
    as_number,
    lose,
)
from trainer.commands.importing.kohya_data import NETWORK_KEYS, put_data, put_prompts_file
from trainer.commands.importing.rules import (
    NEGATIVE,
    Copy,
    CopyIfOn,
    ExceptFamilies,
    ForFamilies,
    Ignore,
    Importer,
    Refuse,
    Switch,
    Unsupported,
    refuse_editing_models,
    refuse_unsupported_models,
)

# No other trainer has any of these keys.
_TELLING_KEYS = (
    r"network_(module|dim|alpha|args|weights)|reg_data_dir|in_json|optimizer_args|save_model_as|enable_bucket"
    r"|token_string|cond_emb_dim"
)
# diffusers' scripts and others have these too, but only kohya reads them from a TOML file.
_TELLING_KEYS_IN_TOML = r"pretrained_model_name_or_path|train_data_dir|dataset_config|optimizer_type|max_train_epochs"
# A TOML file with none but these keys is taken for kohya's too.
_COMMON_KEYS = r"(network_|max_train_|train_|optimizer_|lr_|save_)\w+|learning_rate|output_(dir|name)|seed"
# These share many keys with kohya, so they are looked for first.
_LOOKALIKES = {
    "a config of Musubi Tuner": r"dit|(image|video)_(directory|jsonl_file)",
    "a config of diffusion-pipe": r"micro_batch_size_per_gpu|pipeline_stages|enable_ar_bucket",
    "a config of LoRA Easy Training Scripts": r"general_args",
    "the kohya_ss GUI's file of default values": r"models_dir|accelerate_launch",
}

_REFUSALS = (
    Refuse("cond_emb_dim *lllite*", Unsupported.IMAGE_ADAPTER),
    Refuse("network_module", Unsupported.IMAGE_ADAPTER, "control_net"),
    Refuse("train_inpainting", Unsupported.INPAINTING),
    Refuse("token_string init_word use_*_template", Unsupported.TEXTUAL_INVERSION),
    Refuse("prompts_file", Unsupported.SLIDER),
    Refuse("network_multiplier", Unsupported.SLIDER, NEGATIVE),
    Refuse("network_train_text_encoder_only", Unsupported.TEXT_ENCODER_ALONE),
    Refuse("network_module", Unsupported.VIDEO, "lora_(wan|framepack|hv)"),
    Refuse("network_module", Unsupported.FAMILY, "lora_(lumina|hunyuan|anima)"),
    Refuse("model_type", Unsupported.FAMILY, "chroma"),
    Refuse("gemma2 byt5 qwen3 llm_adapter_path stage_c_checkpoint_path", Unsupported.FAMILY),
    *refuse_unsupported_models("pretrained_model_name_or_path"),
    *refuse_editing_models("pretrained_model_name_or_path"),
)


def _rules() -> tuple[Rule, ...]:
    """The table, in the order in which it is applied. It is a function only so that it can name those below it."""
    return (
        *_REFUSALS,
        _guess_family,
        _put_data,
        Copy("pretrained_model_name_or_path", Path, "model.path"),
        Copy("seed", int, "seed"),
        Copy("gradient_checkpointing", bool, "train.gradient_checkpointing"),
        Copy("max_grad_norm", float, "train.max_grad_norm"),
        # The model
        ExceptFamilies(["flux"], Copy("vae", Path, "model.vae")),
        ForFamilies(
            ["flux"],
            Copy(("ae", "vae"), Path, "model.vae"),
            TextEncoderFile("clip_l", "text_encoder"),
            TextEncoderFile("t5xxl", "text_encoder_2"),
        ),
        ForFamilies(
            ["sd3"],
            TextEncoderFile("clip_l", "text_encoder"),
            TextEncoderFile("clip_g", "text_encoder_2"),
            TextEncoderFile("t5xxl", "text_encoder_3"),
        ),
        Switch("v_parameterization", "model.prediction_type", "v_prediction"),
        _put_zero_terminal_snr,
        ForFamilies(["sd"], _put_clip_options),
        ExceptFamilies(["sd"], Copy("t5xxl_max_token_length", int, "model.max_tokens")),
        ForFamilies(["flux"], Copy("guidance_scale", float, "model.guidance", default=3.5)),
        Ignore("t5xxl_max_token_length max_token_length clip_skip guidance_scale"),
        # The training
        _put_network,
        Copy("mixed_precision", str, "train.precision", convert=precision),
        CopyIfOn("torch_compile", bool, "train.compile"),
        _put_length,
        _put_optimizer,
        _put_schedule,
        _put_text_encoder,
        _put_lora_plus,  # after the optimizer, which should win if the two conflict
        put_loss,
        # The noise
        Ignore("timestep_sampling sigmoid_scale discrete_flow_shift training_shift model_prediction_type"),
        Ignore("weighting_scheme logit_mean logit_std mode_scale min_timestep max_timestep min_snr_gamma noise_offset"),
        _ignore_unused_discount,
        ForFamilies(["flux"], _put_flux_timesteps),
        ExceptFamilies(["flux"], _put_timestep_range),
        ForFamilies(["sd3"], _put_density, Copy("training_shift", float, "timesteps.shift", default=1.0)),
        ForFamilies(
            ["sd"],
            CopyIfOn("min_snr_gamma", float, "loss.min_snr_gamma"),
            CopyIfOn("noise_offset", float, "loss.noise_offset"),
        ),
        # The outputs
        _put_output_dir,
        Copy("save_precision", str, "export.dtype", convert=precision),
        _put_title,
        Copy("metadata_trigger_phrase", str, "export.trigger_words", convert=as_list),
        _put_intervals_and_samples,
        _put_trackers_and_upload,
        # The memory
        _put_deepspeed,
        _put_memory_options,
    )


_REASONS = KeyReasons(
    needless={
        "secrets are never copied; log in, or set them in the environment": "huggingface_token wandb_api_key",
        "attention uses torch's fastest kernel": "xformers diffusers_xformers sdpa mem_eff_attn attn_mode split_attn",
        "latents and captions are always cached": """
            cache_latents* cache_text_encoder_outputs* cache_info skip_cache_check skip_latents_validity_check
            vae_batch_size text_encoder_batch_size no_half_vae use_t5xxl_cache_only tokenizer_cache_dir""",
        "loading and devices are managed automatically here": """
            *data_loader* lowram highvram disable_mmap_load_safetensors mem_eff_save ddp_* dynamo_backend t5xxl_device
            t5xxl_dtype zero3_* async_upload""",
        "exports are safetensors with metadata, and checkpoints can always be resumed": """
            save_model_as use_safetensors save_state save_state_on_train_end no_metadata""",
        "logs go under output_dir": "logging_dir log_prefix log_config log_tracker_config wandb_run_name console_log_*",
        "only for another family": "clip_l clip_g t5xxl",
        "detected from the model": "v2 sdxl",
        "only the GUI reads it": "epoch noise_offset_type",
        "not about training": "config_file output_config debug_dataset show_timesteps*",
    },
    lost={
        "not offered here; `steadytune plan --gpu-memory` suggests other ways to save memory": """
            fp8_* full_fp16 *blocks_to_swap split_mode cpu_offload_checkpointing fused_*
            blockwise_fused_optimizers""",
        "see distributed.offload": "offload_*",
        "captions are encoded as the stock pipeline does": """
            apply_*_attn_mask weighted_captions no_token_padding""",
        "the held-out images follow from `seed`, up to validation.max_images": "validation_seed max_validation_steps",
        "lora.dropout drops an adapter's input instead": "network_dropout dropout rank_dropout module_dropout",
        "the adapters' norm is not limited here": "scale_weight_norms",
        "the only extra noise here is a fixed loss.noise_offset": """
            multires_noise_* ip_noise_gamma* adaptive_noise_scale noise_offset_random_strength""",
        "the only weighting here is loss.min_snr_gamma": """
            debiased_estimation_loss scale_v_pred_loss_like_noise_pred v_pred_like_loss""",
        "see lora.targets and lora.ranks; all layers share one rate and scale": """
            *block_dims *block_alphas *_lr_weight block_lr* train_*block* *_dim *_dims preset network_reg_*""",
        "images are not altered in this way here": "color_aug face_crop_aug_range resize_interpolation",
        "small images are enlarged to their bucket here": "bucket_no_upscale",
        "buckets are limited by data.max_aspect_ratio here": "min_bucket_reso max_bucket_reso",
        "tags are separated by commas here": "caption_separator",
        "see the captions keys, which have nothing like it": """
            caption_dropout_every_n_epochs token_warmup_* *_dropout_rate""",
        "kohya's state cannot be resumed; lora.init_from continues from its LoRA": """
            resume* initial_epoch initial_step skip_until_initial_step""",
        "checkpoint.keep counts checkpoints, and snapshots are never removed": "save_last_n_* save_n_epoch_ratio",
        "samples use the model's own scheduler": "sample_sampler",
        "not written into the exports' metadata": "metadata_* training_comment",
        "only the final export is uploaded, to the top of a model repository": "huggingface_* save_state_to_*",
        "text encoders are trained only as a LoRA of SD or SDXL, and for the whole run": """
            train_text_encoder train_t5xxl learning_rate_te* stop_text_encoder_training""",
        "the schedules here are constant, linear and cosine, down to 0": "lr_scheduler_* lr_decay_steps",
    },
    neutral={
        "lr_scheduler_num_cycles": (1,),
        "lr_scheduler_power": (1,),
        "network_multiplier": (1,),
        "token_warmup_min": (1,),
        "caption_separator": (",",),
        "model_type": ("flux",),
        "huggingface_repo_type": ("model",),
        "train_blocks": ("all",),
        "train_double_block_indices": ("all",),
        "train_single_block_indices": ("all",),
        "num_vectors_per_token": (1,),
        **dict.fromkeys(("split_qkv", "decouple", "use_bias_correction", "safeguard_warmup"), (True,)),
    },
)

_ADAPTER_MODULES = ("networks.lora", "networks.lora_flux", "networks.lora_sd3", "lycoris.kohya")
_JOINT_ATTENTION = [*ATTENTION, *CONTEXT_ATTENTION]
_JOINT_BLOCK = [*_JOINT_ATTENTION, "net.0.proj", "net.2", "norm1.linear", "norm1_context.linear"]
# kohya adapts every layer of the transformer blocks, which is more than our defaults do.
_TARGETS = {
    "sd": UNET_TRANSFORMERS,
    "sd3": _JOINT_BLOCK,
    "flux": [*_JOINT_BLOCK, "proj_mlp", "single_transformer_blocks.*.proj_out", "norm.linear"],
}
_OPTIMIZERS = {
    "adamw": "adamw",
    "pagedadamw": "adamw",
    "pagedadamw32bit": "adamw",
    "adamw8bit": "adamw8bit",
    "pagedadamw8bit": "adamw8bit",
    "adafactor": "adafactor",
    "prodigy": "prodigy",
    "adamwschedulefree": "schedulefree",
}
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
    "cosine_with_min_lr": "cosine",
    "polynomial": "linear",  # another power than 1 is listed as lost
}
_DEFAULT_LR = 2e-6
_SWAPPABLE_BLOCKS = 38  # of SD3.5 Large, and of FLUX.1 where kohya counts two single blocks as one


def _recognises(file: ForeignFile) -> bool:
    if file.is_list or file.syntax == "YAML":
        return False
    names = file.names().union(*map(file.names, file.content))  # also those in sections
    for lookalike, pattern in _LOOKALIKES.items():
        if any_match(pattern, names):
            raise UsageError(
                f"{file.path} is {lookalike}, which is not imported. `steadytune init` writes a new config."
            )
    if "subsets" in file.names("datasets"):
        return True
    if file.syntax == "TOML":
        has_only_common_keys = bool(names) and all(re.fullmatch(_COMMON_KEYS, name) for name in names)
        return has_only_common_keys or any_match(f"{_TELLING_KEYS}|{_TELLING_KEYS_IN_TOML}", names)
    if any_match(_TELLING_KEYS, file.names()):
        raise UsageError(
            f"{file.path} holds the kohya_ss GUI's own settings. Import the TOML that the GUI writes into the output "
            "folder when it starts training, or on `Print training command`."
        )
    return False


def _open_file(draft: Draft) -> KeySection | None:
    """Gather the arguments into one section, since the sections of a training file mean nothing to kohya."""
    content = draft.file.content
    args = draft.open_section(draft.file.path, "", {})
    for name, value in content.items():
        if "datasets" in content and name in ("general", "datasets"):  # which `put_data` reads
            continue
        values = value if isinstance(value, dict) else {name: value}
        for argument, item in values.items():
            args.add(argument, item)

    if set(args.keys) <= {"validation_seed"}:
        _put_data(draft, args)
        draft.notes.append("A data set file says nothing of the model or the training, so those have our defaults.")
        return None
    return args


def _guess_family(draft: Draft, args: KeySection) -> None:
    """Guess the family, which kohya selects by script and not in the file. `sd` stands for SDXL too."""
    module = args.get("network_module", str, "").value
    path = args.get("pretrained_model_name_or_path", str, "").value
    model = path.lower().replace("\\", "/").rpartition("/")[2]
    if module == "networks.lora":
        draft.family = "sd"
    elif "sd3" in module or args.has("clip_g") or model.startswith(("sd3", "stable-diffusion-3")):
        draft.family = "sd3"
    elif "flux" in module or args.has("ae") or args.has("t5xxl") or model.startswith("flux"):
        draft.family = "flux"
    else:
        draft.family = "sd"


def _put_data(draft: Draft, args: KeySection) -> None:
    put_data(draft, args, _REFUSALS)  # a data set may hold any of the training file's keys


def _put_zero_terminal_snr(draft: Draft, args: KeySection) -> None:
    key = args.get("zero_terminal_snr", bool)
    if key.value and not args.get("v_parameterization", bool).value:
        key.lose("it needs v_parameterization here")
    else:
        draft.copy_if_on("model.zero_terminal_snr", key)


def _put_clip_options(draft: Draft, args: KeySection) -> None:
    tokens = args.get("max_token_length", int, 75)
    if tokens.value > 77:
        draft.copy("model.max_tokens", tokens)
    tokens.ignore("the same as the default here")

    skip = args.get("clip_skip", int, 1)
    if skip.value > 1 and "xl" not in draft.get("model.path").lower():
        draft.copy("model.clip_skip", skip)
        draft.notes.append("If the model is SDXL, remove model.clip_skip: kohya ignores it there.")
    skip.ignore("it changes nothing for this model")


def _arguments(args: KeySection, name: str) -> KeySection:
    key = args.get(name, list, [])
    return args.arguments(key, key.value)


def _put_network(draft: Draft, args: KeySection) -> None:
    if draft.method == "controlnet":
        return
    module = args.get("network_module", str, "networks.lora")
    if not any(args.has(name) for name in NETWORK_KEYS):
        draft.put("method", "full")
        draft.notes.append("The file names no network_module, so the whole denoiser is trained.")
        return
    draft.put("method", "lora", module)
    if module.value not in _ADAPTER_MODULES:
        module.lose("no such adapter here; a plain LoRA stands in")

    options = _arguments(args, "network_args")
    rank = args.get("network_dim", int, 4)
    alpha = args.get("network_alpha", float, 1)
    is_lycoris = module.value == "lycoris.kohya"
    if is_lycoris:
        put_lycoris(draft, options, rank, alpha)
        draft.copy_if_on("lora.rank_stabilised", options.get("rs_lora", bool))
    else:
        put_rank(draft, rank, alpha)

    has_weights = draft.copy("lora.init_from", args.get("network_weights", Path))
    if has_weights and args.get("dim_from_weights", bool).value:
        args.get("dim_from_weights").ignore("lora.init_from keeps its file's ranks")
    else:
        _put_targets(draft, options, is_lycoris=is_lycoris)


def _put_targets(draft: Draft, options: KeySection, *, is_lycoris: bool) -> None:
    preset = options.get("preset", str, "full")
    attention = ATTENTION if draft.family == "sd" else _JOINT_ATTENTION
    lycoris_presets = {"attn-only": attention, "attn-mlp": _TARGETS[draft.family]}
    if is_lycoris and preset.value in lycoris_presets:
        draft.put("lora.targets", lycoris_presets[preset.value], preset)
        options.ignore("conv_dim conv_alpha")
        return

    rank = draft.get("lora.rank", 16)
    alpha = draft.get("lora.alpha", rank)
    conv_rank = options.get("conv_dim", int, rank if is_lycoris else 0)
    conv_alpha = options.get("conv_alpha", float, alpha if is_lycoris else 1)
    carried = [preset] if preset.value == "full" else []
    if draft.family == "sd" and conv_rank.value:
        put_convolutions(draft, conv_rank, conv_alpha, *carried)
    else:
        draft.put("lora.targets", _TARGETS[draft.family], *carried)
        options.ignore("conv_dim conv_alpha")


def _put_length(draft: Draft, args: KeySection) -> None:
    epochs = args.get("max_train_epochs", int)
    steps = args.get("max_train_steps", int, 1600)
    if draft.copy_if_on("train.epochs", epochs):
        steps.ignore("kohya lets max_train_epochs overrule it")
    else:
        draft.copy_if_on("train.steps", steps)


def _put_optimizer(draft: Draft, args: KeySection) -> None:
    arguments = _arguments(args, "optimizer_args")
    name = args.get("optimizer_type", str, "AdamW")
    ours = _OPTIMIZERS.get(name.value.lower().rpartition(".")[2])
    eight_bits = args.get("use_8bit_adam", bool)
    if eight_bits.value and not name.is_given:
        name = eight_bits
        ours = "adamw8bit"

    rate = args.get("learning_rate", float, _DEFAULT_LR)
    if draft.method == "lora":
        denoiser_rate = args.get("unet_lr", float)
        if denoiser_rate.value:
            rate.ignore("unet_lr overrules it")
            rate = denoiser_rate
        elif denoiser_rate.value == 0:
            denoiser_rate.lose("the denoiser is always trained here")

    check_fixed_optimizer_options(ours, rate, arguments, relative_by_default=True)
    put_optimizer(draft, name, ours, rate, arguments)
    if draft.get("optimizer.name") in ("adafactor", "prodigy", "schedulefree"):  # these libraries' default is 0
        draft.put("optimizer.weight_decay", draft.get("optimizer.weight_decay", 0.0))


def _put_schedule(draft: Draft, args: KeySection) -> None:
    if draft.get("optimizer.name") == "schedulefree":
        draft.copy("optimizer.warmup_steps", _arguments(args, "optimizer_args").get("warmup_steps", int))
        args.ignore("lr_scheduler lr_warmup_steps")
        return

    schedule = args.get("lr_scheduler", str, "constant")
    warmup = args.get("lr_warmup_steps", float, 0)
    put_schedule(draft, schedule, _SCHEDULES)
    if schedule.value == "cosine_with_restarts":
        cycles = args.get("lr_scheduler_num_cycles", int, 1)
        draft.put("optimizer.restarts", (cycles.value - 1) or None, cycles)
    if schedule.value == "cosine_with_min_lr":
        ratio = args.get("lr_scheduler_min_lr_ratio", float, 0)
        if ratio.value:
            draft.put("optimizer.min_lr", ratio.value * draft.get("optimizer.lr", 1e-4), ratio)

    if 0 < warmup.value < 1:
        total_steps = draft.get("train.steps") or draft.get("train.epochs", 0) * draft.epoch_steps
        put_warmup_share(draft, warmup, total_steps)
    else:
        draft.put("optimizer.warmup_steps", int(warmup.value) or None, warmup)


def _put_text_encoder(draft: Draft, args: KeySection) -> None:
    """kohya trains the text encoders unless it is told not to."""
    if draft.method == "full" and draft.family == "sd" and not args.has("train_text_encoder"):
        draft.notes.append("The text encoder stays as it is. For SD 1 and 2, kohya's train_db.py trains it too.")
    if draft.method != "lora":
        return

    denoiser_only = args.get("network_train_unet_only", bool, False)
    rate = args.get("text_encoder_lr")
    try:
        rates = [as_number(item) for item in as_list(rate.value)] if rate.is_given else []
    except (ValueError, OverflowError):
        raise args.mistake(rate, "a number, or a list of them") from None

    if denoiser_only.value or (rates and not any(rates)):
        draft.put("lora.text_encoder", False, denoiser_only if denoiser_only.value else rate)
        args.ignore("text_encoder_lr network_train_unet_only")
        return
    is_adapted = draft.family == "sd" and draft.put("lora.text_encoder", True, denoiser_only)
    if not is_adapted:
        keys = [denoiser_only, rate] if rates else [denoiser_only]
        lose(keys, "text encoders are adapted only for SD and SDXL here, and not with LoKr")
        return

    if len(set(rates)) > 1:
        rate.lose("the text encoders share one rate here, the highest")
    general_rate = args.get("learning_rate", float, _DEFAULT_LR)
    if rates:
        draft.put("optimizer.text_encoder_lr", max(rates), rate)
    elif not (general_rate.why_lost or args.get("unet_lr").why_lost):
        draft.copy("optimizer.text_encoder_lr", general_rate)


def _put_lora_plus(draft: Draft, args: KeySection) -> None:
    if draft.method == "lora":
        ratio = _arguments(args, "network_args").get(("loraplus_unet_lr_ratio", "loraplus_lr_ratio"), float)
        draft.copy_if_on("optimizer.lora_plus", ratio)


def _ignore_unused_discount(draft: Draft, args: KeySection) -> None:
    if not args.get("multires_noise_iterations").value:
        args.ignore("multires_noise_discount")


def _put_timestep_range(draft: Draft, args: KeySection) -> None:
    lowest = args.get("min_timestep", int, 0)
    highest = args.get("max_timestep", int, TIMESTEPS)
    if lowest.value != 0 or highest.value != TIMESTEPS:
        draft.put("timesteps.range", [lowest.value / TIMESTEPS, highest.value / TIMESTEPS], lowest, highest)


def _put_flux_timesteps(draft: Draft, args: KeySection) -> None:
    sampling = args.get("timestep_sampling", str, "sigma")
    shift = args.get("discrete_flow_shift", float, 3.0)
    if sampling.value == "sigma":
        _put_density(draft, args, sampling)
    elif sampling.value == "uniform":
        draft.put("timesteps.distribution", "uniform", sampling)
    elif sampling.value in ("sigmoid", "shift", "flux_shift"):
        draft.put("timesteps.distribution", "logit_normal", sampling)
        draft.copy("timesteps.logit_std", args.get("sigmoid_scale", float))
    else:
        sampling.lose("no such distribution here")

    if sampling.value in ("sigma", "shift"):
        draft.copy("timesteps.shift", shift)
    elif sampling.value in ("uniform", "sigmoid"):
        draft.put("timesteps.shift", 1.0, sampling)

    prediction = args.get("model_prediction_type", str, "sigma_scaled")
    if prediction.value != "raw":
        prediction.lose("the loss is always on the velocity here, which is kohya's `raw`")
    _check_weighting(args)


def _put_density(draft: Draft, args: KeySection, *keys: ForeignKey) -> None:
    """Convert `weighting_scheme`, which despite its name also chooses how timesteps are drawn."""
    scheme = args.get("weighting_scheme", str, "uniform")
    distribution = scheme.value if scheme.value in ("logit_normal", "mode") else "uniform"
    draft.put("timesteps.distribution", distribution, scheme, *keys)
    if scheme.value == "logit_normal":
        mean = args.get("logit_mean", float, 0)
        # For FLUX.1 the draw indexes a schedule that begins at the noise, which mirrors it.
        our_mean = -mean.value if draft.family == "flux" else mean.value
        draft.put("timesteps.logit_mean", our_mean or 0, mean)  # not -0.0
        draft.copy("timesteps.logit_std", args.get("logit_std", float))
    elif scheme.value == "mode":
        draft.copy("timesteps.mode_scale", args.get("mode_scale", float))
    _check_weighting(args)


def _check_weighting(args: KeySection) -> None:
    scheme = args.get("weighting_scheme", str, "uniform")
    if scheme.value not in ("logit_normal", "mode", "uniform", "none"):
        scheme.lose("the only weighting here is loss.min_snr_gamma")


def _put_output_dir(draft: Draft, args: KeySection) -> None:
    name = args.get("output_name", str)
    draft.put_output_dir(args.get("output_dir", Path), name.value, name)


def _put_title(draft: Draft, args: KeySection) -> None:
    name = "metadata_title" if args.has("metadata_title") else "output_name"
    draft.copy("export.title", args.get(name, str))


def _put_intervals_and_samples(draft: Draft, args: KeySection) -> None:
    put_save_interval(draft, *_interval(draft, args, "save", "checkpoint.every"))
    if put_prompts_file(draft, args.get("sample_prompts", Path)):
        if draft.put("sample.every", *_interval(draft, args, "sample", "sample.every")):
            args.ignore("sample_at_first")
    else:
        args.ignore("sample_every_n_steps sample_every_n_epochs sample_at_first sample_sampler")
    if draft.get("validation.split"):
        draft.put("validation.every", *_interval(draft, args, "validate", "validation.every"))


def _interval(draft: Draft, args: KeySection, verb: str, our_key: str) -> tuple[int | None, ForeignKey]:
    """The steps between two saves, samples or validations, and the key that gives them, in steps or in epochs."""
    steps = args.get(f"{verb}_every_n_steps", int)
    epochs = args.get(f"{verb}_every_n_epochs", int)
    if not epochs.value:
        return steps.value or None, steps
    epochs_win = verb == "sample" and draft.epoch_steps  # for samples alone, kohya prefers the epochs
    if steps.value and not epochs_win:
        epochs.lose("there is one interval here, and it follows the one in steps")
        return steps.value, steps
    steps.ignore()
    return epochs_as_steps(draft, epochs, our_key), epochs


def _put_trackers_and_upload(draft: Draft, args: KeySection) -> None:
    default = "tensorboard" if args.has("logging_dir") else None  # a logging_dir alone turns TensorBoard on
    put_trackers(draft, args.get("log_with", str, default), args.get("log_tracker_name", str))
    repository = args.get("huggingface_repo_id", str)
    if repository.value:
        visibility = args.get("huggingface_repo_visibility", str)
        put_upload(draft, repository, visibility.value != "public", visibility)


def _put_deepspeed(draft: Draft, args: KeySection) -> None:
    deepspeed = args.get("deepspeed", bool)
    if deepspeed.value:
        stage = args.get("zero_stage", int, 2)
        draft.put("distributed.strategy", f"zero{stage.value}" if stage.value else "ddp", deepspeed, stage)
    args.ignore("zero_stage")


def _put_memory_options(draft: Draft, args: KeySection) -> None:
    fp8_switches = [args.get("fp8_base", bool), args.get("fp8_base_unet", bool)]
    if turned_on := [key for key in fp8_switches if key.value]:
        draft.put("train.quantise", "fp8", *turned_on)

    swapped = args.get("blocks_to_swap", int)
    if swapped.value:
        draft.put("train.offload_blocks", min(round(swapped.value / _SWAPPABLE_BLOCKS, 2), 1), swapped)

    full_bf16 = args.get("full_bf16", bool)
    if full_bf16.value and draft.method == "lora":
        full_bf16.lose("an adapter is trained in fp32 here, which takes little memory")
    else:
        draft.copy_if_on("train.stochastic_rounding", full_bf16)


IMPORTER = Importer("kohya", _recognises, _open_file, _rules(), _REASONS)
