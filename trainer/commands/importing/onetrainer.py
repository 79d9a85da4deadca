"""OneTrainer. The defaults in this table are those of its config classes, to which a preset adds a few keys."""

import math
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trainer.base.errors import UsageError
from trainer.commands.importing import simpletuner
from trainer.commands.importing.common_data import epochs_as_steps
from trainer.commands.importing.common_training import (
    OTHER_ADAPTER,
    UNET_FAMILIES,
    check_fixed_optimizer_options,
    in_optimizer_steps,
    layers_containing,
    precision,
    put_batch,
    put_lokr,
    put_optimizer,
    put_rank,
    put_schedule,
    put_warmup_share,
)
from trainer.commands.importing.draft import Draft, Rule
from trainer.commands.importing.files import ForeignFile, any_match
from trainer.commands.importing.keys import (
    ForeignKey,
    KeyReasons,
    KeySection,
    Spellings,
    inherited,
    lose,
)
from trainer.commands.importing.onetrainer_data import put_concepts, put_list_file, put_samples
from trainer.commands.importing.rules import (
    OFF,
    Copy,
    CopyIfOn,
    CopyWithSwitch,
    ForFamilies,
    Ignore,
    Importer,
    Refuse,
    Switch,
    Unsupported,
    other_than,
    refusal,
    refuse_editing_models,
    refuse_unsupported_models,
)

# No other trainer has any of the first keys, nor two of the second.
_TELLING_KEYS = (
    r"concept_file_name|sample_definition_file_name|output_model_(destination|format)|learning_rate_scheduler"
    r"|optimizer_defaults|layer_filter_preset"
)
_COMMON_KEYS = {"__version", "training_method", "model_type", "base_model_name", "workspace_dir", "concepts"}

# By `model_type`.
_FAMILIES = {
    "STABLE_DIFFUSION_15": "sd",
    "STABLE_DIFFUSION_20": "sd",
    "STABLE_DIFFUSION_20_BASE": "sd",
    "STABLE_DIFFUSION_21": "sd",
    "STABLE_DIFFUSION_21_BASE": "sd",
    "STABLE_DIFFUSION_XL_10_BASE": "sdxl",
    "STABLE_DIFFUSION_3": "sd3",
    "STABLE_DIFFUSION_35": "sd3",
    "FLUX_DEV_1": "flux",
    "FLUX_2": "flux2",
    "QWEN": "qwen_image",
    "Z_IMAGE": "z_image",
}

_DENOISER_REFUSALS = (
    Refuse("train", Unsupported.TEXT_ENCODER_ALONE, OFF),
    *refuse_unsupported_models("model_name"),
    *refuse_editing_models("model_name"),
)


def _rules() -> tuple[Rule, ...]:
    """The table, in the order in which it is applied. It is a function only so that it can name those below it."""
    return (
        Refuse("training_method", Unsupported.TEXTUAL_INVERSION, "EMBEDDING"),
        Refuse("training_method", Unsupported.VAE, "VAE"),
        Refuse("training_method", Unsupported.OTHER, other_than(["LORA", "FINE_TUNE"])),
        Refuse("model_type", Unsupported.INPAINTING, "INPAINTING|FILL"),
        Refuse("model_type", Unsupported.IMAGE_CHANNELS, "DEPTH"),
        Refuse("model_type", Unsupported.VIDEO, "VIDEO|^WAN"),
        Refuse("model_type", Unsupported.FAMILY, other_than(_FAMILIES)),
        Refuse(
            "custom_conditioning_image",
            Unsupported.INPAINTING,
            advice="OneTrainer gives -condlabel.png files only to inpainting models. To train FLUX.2 or a ControlNet "
            "on them, import without that key, and set each source's `references` to condlabel.",
        ),
        *refuse_unsupported_models("base_model_name"),
        *refuse_editing_models("base_model_name"),
        _refuse_trained_embeddings,
        _refuse_early_versions,
        # The model
        _put_model,
        ForFamilies(["flux"], Copy("text_encoder_2_sequence_length", int, "model.max_tokens", default=77)),
        ForFamilies(["flux2"], Copy("text_encoder_sequence_length", int, "model.max_tokens", default=512)),
        _put_guidance,
        ForFamilies(["sd"], Copy("text_encoder_layer_skip", int, "model.clip_skip", convert=_clip_skip)),
        _check_denoiser_stop,
        # The training
        put_concepts,
        _put_batch_and_epochs,
        Copy("train_dtype", str, "train.precision", default="FLOAT_16", convert=precision),
        _put_adapter,
        _put_optimizer,
        _put_schedule,
        _put_gradient_clipping,
        _put_ema,
        _put_text_encoders,
        # The noise and the loss
        _put_timestep_distribution,
        Ignore("noising_weight noising_bias timestep_shift"),
        _put_timestep_shift_and_range,
        CopyIfOn("offset_noise_weight", float, "loss.noise_offset"),
        ForFamilies(UNET_FAMILIES, _put_prediction_type),
        Ignore("force_*_prediction rescale_noise_scheduler_to_zero_terminal_snr"),
        _put_loss,
        # The outputs. OneTrainer's backups are our checkpoints, and its saves are our snapshots.
        put_samples,
        _put_output_dir,
        Copy("output_dtype", str, "export.dtype", convert=precision),
        Switch("tensorboard", "report.trackers", ["tensorboard"], default=True),
        _Interval("backup_after", "checkpoint.every", default=30, default_unit="MINUTE"),
        CopyWithSwitch("rolling_backup", "rolling_backup_count", int, "checkpoint.keep", default=3),
        Ignore("rolling_backup_count"),
        _Interval(("save_every", "save_after"), "export.every", default=0, default_unit="NEVER"),
        _put_sample_interval,
        _ignore_unused_validation,
        # The memory
        _put_weight_dtype,
        _put_checkpointing_and_offloading,
        CopyIfOn("compile", bool, "train.compile"),
    )


_REASONS = KeyReasons(
    needless={
        "secrets are never copied; log in, or set them in the environment": "secrets huggingface_token",
        "attention uses torch's fastest kernel": "attention_mechanism",
        "the cache is managed automatically here": "*cache_dir latent_caching clear_cache_before_training only_cache",
        "loading and devices are managed automatically here": """
            *_device device_indexes *gradient_reduce* *async_offloading dataloader_threads enable_autocast_cache
            fallback_train_dtype *weight_dtype quantization offline_mode""",
        "not a part of this family": """
            unet prior transformer unconditional_transformer text_encoder_[234] effnet_encoder decoder*""",
        "only for another family, for video or for embeddings": """
            *_sequence_length frames length vb_loss_strength *embedding *embeddings embedding_* preserve_embedding_norm
            sample_video_format sample_audio_format""",
        "exports are safetensors with metadata, and checkpoints can always be resumed": """
            output_model_format include_train_config continue_last_backup backup_before_save prevent_overwrites
            save_filename_prefix""",
        "logs and samples go under output_dir": "debug_* tensorboard_* samples_to_tensorboard sample_image_format",
        "detected from the model": "model_type",
        "only OneTrainer's window reads it": "optimizer_defaults concept_stats name cloud lokr_vec_trick",
        "not about training": "__version",
    },
    lost={
        "not offered here; `steadytune plan --gpu-memory` suggests other ways to save memory": """
            *activation_offloading offload_fraction""",
        "lora.dropout drops an adapter's input instead": "dropout_probability",
        "the launcher decides on the GPUs, and train.global_batch_size on the batch": "multi_gpu",
        "samples and the order of images take their seeds from `seed`": "seed random_seed",
        "samples are generated by the stock pipeline, with the model's own scheduler": """
            noise_scheduler force_last_timestep sample_inpainting *_image_path non_ema_sampling""",
        "samples and snapshots begin with the run here": "*_skip_first",
        "captions are encoded as the stock pipeline does": "*_layer_skip *attention_mask",
        "the loss is either mse or huber here, and has no factor": "*_strength loss_scaler",
        "the only weighting here is loss.min_snr_gamma, for SD and SDXL": "loss_weight_fn",
        "the only extra noise here is a fixed loss.noise_offset": "generalized_offset_noise perturbation_noise_weight",
        "a mask only weights the loss here": "*masked_*",
        "images are not altered in this way here": "enable_random_* enable_fixed_* force_circular_padding",
        "see the captions keys, which have nothing like it": "tag_* caps_*",
        "see the validation keys, which hold out a share of the images": "validat*",
        "the schedules here are constant, linear and cosine, down to 0": "learning_rate_* *scheduler*",
        "only `model.path` and `model.vae` name files here": "model_name",
    },
    neutral={
        **dict.fromkeys(("train", "include", "enabled", "lokr_dora_on_output"), (True,)),
        **dict.fromkeys(("guidance_scale", "clip_threshold", "learning_rate_cycles"), (1,)),
        "type": ("STANDARD",),
        "loss_weight_fn": ("CONSTANT",),
        "stop_training_after_unit": ("NEVER",),
        "tag_delimiter": (",",),
        "percentile_clipping": (100,),
        "decay_rate": (-0.8,),
        "d0": (1e-6,),
        "growth_rate": (math.inf,),
        "weight_lr_power": (2,),
    },
)
# For the VAE and the text encoders.
_FROZEN_PART_REASONS = KeyReasons(
    needless={
        "this part is not loaded during training here, unless it is trained": """
            gradient_checkpointing offload_fraction activation_offloading""",
        **_REASONS.needless,
    },
    lost=_REASONS.lost,
    neutral=_REASONS.neutral,
)

_TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
_TEXT_ENCODER_COUNTS = {"sdxl": 2, "flux": 2, "sd3": 3}  # the other families have one
_QUANTISED = {"FLOAT_8": "fp8", "FLOAT_W8A8": "fp8", "INT_8": "int8", "INT_W8A8": "int8", "NFLOAT_4": "nf4"}
_TRANSFORMER_PRESETS = {"blocks": ["*transformer_blocks.*"], "attn-only": ["*attn*"]}
_UNET_PRESETS = {"attn-mlp": ["attentions.*"], "attn-only": ["*attn*"]}
# Our targets by family and `layer_filter_preset`, besides `full`.
_PRESETS = {
    "sd": _UNET_PRESETS,
    "sdxl": _UNET_PRESETS,
    "sd3": _TRANSFORMER_PRESETS,
    "flux": _TRANSFORMER_PRESETS | {"attn-mlp": ["*attn*", "ff.net.*", "proj_mlp"]},
    "flux2": _TRANSFORMER_PRESETS,
    "qwen_image": _TRANSFORMER_PRESETS | {"attn-mlp": ["*attn*", "img_mlp.*", "txt_mlp.*"]},
    "z_image": {
        "blocks": ["layers.*"],
        "attn-only": ["layers.*.attention.*"],
        "attn-mlp": ["layers.*.attention.*", "layers.*.feed_forward.*"],
    },
}
# Our optimizer's name, the weight decay that OneTrainer defaults to, and the further options that change its result.
_OPTIMIZERS = {
    "ADAMW": ("adamw", 0.01, "amsgrad maximize"),
    "ADAM": ("adamw", 0.0, "amsgrad maximize"),
    "ADAMW_8BIT": ("adamw8bit", 0.01, "percentile_clipping"),
    "ADAM_8BIT": ("adamw8bit", 0.0, "percentile_clipping"),
    "ADAFACTOR": ("adafactor", 0.0, "beta1 clip_threshold decay_rate"),
    "PRODIGY": ("prodigy", 0.0, "beta3 d0 growth_rate"),
    "SCHEDULE_FREE_ADAMW": ("schedulefree", 0.01, "r weight_lr_power"),
}
_SCHEDULES = {"CONSTANT": "constant", "LINEAR": "linear", "COSINE": "cosine"}
_DISTRIBUTIONS = {"UNIFORM": "uniform", "LOGIT_NORMAL": "logit_normal", "HEAVY_TAIL": "mode", "COS_MAP": "cosmap"}
_TIME_UNITS = ("EPOCH", "STEP", "SECOND", "MINUTE", "HOUR", "NEVER", "ALWAYS")
_MINUTES_IN_UNIT = {"SECOND": 1 / 60, "MINUTE": 1, "HOUR": 60}
_STEPS_IN_PLACE_OF_TIME = 500
_DEFAULT_LR = 3e-6


def _recognises(file: ForeignFile) -> bool:
    names = file.names()
    if file.is_list:
        is_concepts = "path" in names and any_match("enabled|balancing|include_subdirectories|__version", names)
        is_samples = "prompt" in names and any_match("diffusion_steps|random_seed|__version", names)
        return (is_concepts or is_samples) and not simpletuner.IMPORTER.recognises(file)  # whose keys tell more
    return file.syntax == "JSON" and (any_match(_TELLING_KEYS, names) or len(_COMMON_KEYS & names) > 1)


def _open_file(draft: Draft) -> KeySection | None:
    if draft.file.is_list:
        put_list_file(draft)
        return None
    return draft.open_section(draft.file.path, "", draft.file.content)


def _denoiser(draft: Draft, args: KeySection) -> KeySection:
    """The denoiser's section. A config has a section for each part of every family."""
    if draft.family in UNET_FAMILIES:
        return args.section("unet")
    return args.section(("transformer", "prior"))  # `prior` in older files


def _epochs(args: KeySection) -> ForeignKey:
    return args.get("epochs", int, 100)


def _accumulation(args: KeySection) -> ForeignKey:
    return args.get("gradient_accumulation_steps", int, 1)


def _refuse_trained_embeddings(draft: Draft, args: KeySection) -> None:
    for embedding in args.sections("additional_embeddings"):
        is_trained = embedding.get("train", bool, True)
        if is_trained.value:
            raise refusal(embedding, is_trained, Unsupported.TEXTUAL_INVERSION)
        embedding.lose_all("embeddings are not loaded here, so their placeholders stay plain text")


def _refuse_early_versions(draft: Draft, args: KeySection) -> None:
    if args.has("train_unet") or isinstance(args.get("optimizer").value, str):
        raise UsageError(f"{args.file} is from an early OneTrainer. Open it in a newer one, and save it again.")


def _put_model(draft: Draft, args: KeySection) -> None:
    model_type = args.get("model_type", str, "STABLE_DIFFUSION_15")
    draft.family = _FAMILIES[model_type.value.upper().partition(":")[0]]
    denoiser = _denoiser(draft, args)
    draft.apply(denoiser, _DENOISER_REFUSALS)

    default = "stable-diffusion-v1-5/stable-diffusion-v1-5" if draft.family == "sd" else None
    base = args.get("base_model_name", Path, default)
    has_denoiser_file = draft.copy("model.path", denoiser.get("model_name", Path))
    draft.copy("model.base" if has_denoiser_file else "model.path", base)

    vae = args.section("vae", _FROZEN_PART_REASONS)
    draft.copy("model.vae", vae.get("model_name", Path))
    vae.ignore("train")


def _put_guidance(draft: Draft, args: KeySection) -> None:
    denoiser = _denoiser(draft, args)
    if draft.family in ("flux", "flux2"):
        guidance = denoiser.get("guidance_scale", float, 1)
        if guidance.value != 1:
            draft.copy("model.guidance", guidance)
    denoiser.ignore("guidance_scale")


def _clip_skip(skipped_layers: int) -> int | None:
    return skipped_layers + 1 if skipped_layers else None


def _check_denoiser_stop(draft: Draft, args: KeySection) -> None:
    _check_stop(args, _denoiser(draft, args), default=0, default_unit="NEVER")


def _check_stop(args: KeySection, part: KeySection, default: int, default_unit: str) -> None:
    """Report a part of the model whose training stops before the run's end."""
    after = part.get("stop_training_after", int, default)
    unit = part.choice("stop_training_after_unit", _TIME_UNITS, default_unit)
    is_after_the_end = unit.value == "EPOCH" and after.value >= _epochs(args).value
    if after.value and unit.value != "NEVER" and not is_after_the_end:
        after.lose("whatever is trained is trained for the whole run here")
    part.ignore("stop_training_after stop_training_after_unit")


def _put_batch_and_epochs(draft: Draft, args: KeySection) -> None:
    put_batch(draft, [args.get("batch_size", int, 1)], _accumulation(args))

    # In an epoch OneTrainer uses an image at one of the resolutions, and we use it at each.
    epochs = _epochs(args)
    resolutions = 1 + len(draft.get("data.extra_resolutions", []))
    draft.put("train.epochs", (epochs.value + resolutions - 1) // resolutions, epochs)
    if resolutions > 1:
        draft.notes.append(
            f"An epoch here has each image at all {resolutions} resolutions, so epochs are divided by that."
        )


def _put_adapter(draft: Draft, args: KeySection) -> None:
    method = args.get("training_method", str, "FINE_TUNE")
    draft.put("method", "lora" if method.value.upper() == "LORA" else "full", method)
    if draft.method == "full":
        layer_filter = args.get("layer_filter", str)
        if layer_filter.value:
            layer_filter.lose("a full fine-tune trains every layer here")
        args.ignore("peft_type dropout_probability layer_filter_* lora_* lokr_* oft_*")
        return

    peft_type = args.get("peft_type", str, "LORA")
    alpha = args.get("lora_alpha", float, 1.0)
    if peft_type.value == "LOKR":
        draft.put("lora.kind", "lokr", peft_type)
        factor = args.get("lokr_decompose_factor", int, -1)
        full_matrix = args.get("lokr_full_matrix", bool)
        put_lokr(draft, args.get("lokr_dim", int, 16), alpha, factor, full_matrix)
        args.ignore("lora_rank lora_decompose* oft_*")
    elif peft_type.value == "LOHA":
        draft.put("lora.kind", "loha", peft_type)
        put_rank(draft, args.get("lora_rank", int, 16), alpha)
        args.ignore("lora_decompose_* lokr_* oft_*")
    else:
        if peft_type.value != "LORA":
            peft_type.lose(OTHER_ADAPTER)
        dora = args.get("lora_decompose", bool)
        draft.put("lora.kind", "dora" if dora.value else "lora", peft_type, dora)
        put_rank(draft, args.get("lora_rank", int, 16), alpha)
        if dora.value:
            on_outputs = args.get("lora_decompose_output_axis", bool, False)
            if not on_outputs.value:
                on_outputs.lose("DoRA's magnitudes are those of the outputs here")
        args.ignore("lora_decompose_* lokr_* oft_*")
    draft.copy("lora.init_from", args.get("lora_model_name", Path))
    _put_targets(draft, args)


def _put_targets(draft: Draft, args: KeySection) -> None:
    """The filter decides. OneTrainer's window fills it in from the preset, which is all that some files name."""
    layer_filter = args.get(("layer_filter", "lora_layers"), str, "")
    preset = args.get(("layer_filter_preset", "lora_layer_preset"), str, "full")
    is_regex = args.get(("layer_filter_regex", "lora_layers_regex"), bool)
    preset.ignore("layer_filter spells it out")
    if layer_filter.value and not is_regex.value:
        words = [word.strip() for word in layer_filter.value.split(",")]
        matches_all = "" in words
        draft.put("lora.targets", ["*"] if matches_all else list(map(layers_containing, words)), layer_filter)
    elif targets := _PRESETS[draft.family].get(preset.value):
        draft.put("lora.targets", targets, preset, layer_filter, is_regex)
    elif layer_filter.value:
        lose(
            [layer_filter, is_regex], "lora.targets takes no regular expressions; the family's default layers stand in"
        )
    else:
        draft.put("lora.targets", ["*"], preset, is_regex)


def _put_optimizer(draft: Draft, args: KeySection) -> None:
    arguments = args.section("optimizer")
    name = arguments.get("optimizer", str, "ADAMW")
    ours, weight_decay, further_options = _OPTIMIZERS.get(name.value, (None, None, ""))
    rate = inherited([_denoiser(draft, args), args], "learning_rate", float, _DEFAULT_LR)
    draft.put("optimizer.weight_decay", weight_decay)
    check_fixed_optimizer_options(ours, rate, arguments, relative_by_default=False)
    put_optimizer(draft, name, ours, rate, arguments)

    if scale := _rate_scale(draft, args):
        scaler = args.get("learning_rate_scaler", str)
        draft.put("optimizer.lr", draft.get("optimizer.lr") * scale, scaler)
        if scaler.value.startswith("GLOBAL_"):
            scaler.lose("optimizer.lr is scaled as for one GPU")

    beta1 = arguments.get("beta1", float, 0.9)
    beta2 = arguments.get("beta2", float, 0.999)
    if ours not in (None, "adafactor") and (beta1.is_given or beta2.is_given):
        draft.put("optimizer.betas", [beta1.value, beta2.value], beta1, beta2)
    for option, key in arguments.keys.items():  # a saved config has the options of all optimizers
        if option not in further_options.split():
            key.ignore("only for another optimizer, or for the speed of this one")


def _rate_scale(draft: Draft, args: KeySection) -> float | None:
    """The factor by which `learning_rate_scaler` multiplies every rate. None if it is off, or no rate was carried."""
    scaler = args.get("learning_rate_scaler", str, "NONE")
    batch_size = draft.get("train.batch_size", 1)
    accumulation = draft.get("train.global_batch_size", batch_size) // batch_size
    sizes = {"BATCH": batch_size, "GRADIENT_ACCUMULATION": accumulation, "BOTH": batch_size * accumulation}
    size = sizes.get(scaler.value.removeprefix("GLOBAL_"))
    return math.sqrt(size) if size and draft.get("optimizer.lr") else None


def _put_schedule(draft: Draft, args: KeySection) -> None:
    warmup = args.get("learning_rate_warmup_steps", float, 200)
    if draft.get("optimizer.name") == "schedulefree":  # which counts its own steps
        draft.put("optimizer.warmup_steps", int(warmup.value), warmup)
        args.ignore("learning_rate_scheduler")
        return

    schedule = args.get("learning_rate_scheduler", str, "CONSTANT")
    put_schedule(draft, schedule, _SCHEDULES)
    if schedule.value in _SCHEDULES:
        args.ignore("learning_rate_cycles custom_learning_rate_scheduler scheduler_params")
    if 0 < warmup.value <= 1:
        put_warmup_share(draft, warmup, _epochs(args).value * draft.epoch_steps)
    else:
        draft.put("optimizer.warmup_steps", in_optimizer_steps(warmup, _accumulation(args).value), warmup)


def _put_gradient_clipping(draft: Draft, args: KeySection) -> None:
    is_null = "clip_grad_norm" in args.keys and not args.has("clip_grad_norm")  # which turns clipping off
    norm = args.get("clip_grad_norm", float)
    draft.put("train.max_grad_norm", 0 if is_null else norm.value, norm)


def _put_ema(draft: Draft, args: KeySection) -> None:
    """OneTrainer applies its decay once in several steps, and we apply ours in each."""
    mode = args.choice("ema", ("OFF", "GPU", "CPU"), "OFF")
    decay = args.get("ema_decay", float, 0.999)
    interval = args.get("ema_update_step_interval", int, 5)
    if mode.is_off:
        args.ignore("ema_decay ema_update_step_interval non_ema_sampling")
        return
    decay_per_step = round(max(decay.value, 0) ** (1 / max(interval.value, 1)), 8)
    if draft.put("ema.decay", decay_per_step, mode, decay, interval) and mode.value == "CPU":
        draft.put("ema.on_cpu", True, mode)


def _put_text_encoders(draft: Draft, args: KeySection) -> None:
    """OneTrainer trains the text encoders unless it is told not to."""
    names = _TEXT_ENCODERS[: _TEXT_ENCODER_COUNTS.get(draft.family, 1)]
    encoders = [args.section(name, _FROZEN_PART_REASONS) for name in names]
    draft.copy_shared("captions.dropout", [encoder.get("dropout_probability", float, 0) for encoder in encoders])

    switches = {encoder: encoder.get("train", bool, True) for encoder in encoders}
    trained = {encoder: switch for encoder, switch in switches.items() if switch.value}
    can_be_adapted = draft.family in UNET_FAMILIES and draft.method == "lora"
    if trained and can_be_adapted and draft.put("lora.text_encoder", True, *trained.values()):
        turned_off = [switch for switch in switches.values() if not switch.value]
        lose(turned_off, "both text encoders are adapted here, or neither")
        scale = _rate_scale(draft, args) or 1
        rates = [inherited([encoder, args], "learning_rate", float, _DEFAULT_LR) for encoder in trained]
        draft.put_shared("optimizer.text_encoder_lr", [(key.value * scale, key) for key in rates if not key.why_lost])
        for encoder in trained:
            _check_stop(args, encoder, default=30, default_unit="EPOCH")
    else:
        lose(trained.values(), "text encoders are trained only as a LoRA of SD or SDXL, and not with LoKr")

    for encoder in encoders:
        is_included = encoder.get("include", bool, True)
        if not is_included.value:
            is_included.lose("every text encoder of the model is used here")
        encoder.ignore("learning_rate stop_training_after stop_training_after_unit")


def _put_timestep_distribution(draft: Draft, args: KeySection) -> None:
    distribution = args.get("timestep_distribution", str, "UNIFORM")
    weight = args.get("noising_weight", float, 0.0)
    bias = args.get("noising_bias", float, 0.0)
    if not draft.put("timesteps.distribution", _DISTRIBUTIONS.get(distribution.value), distribution):
        distribution.lose("no such distribution here; the family's default stands in")
    elif distribution.value == "LOGIT_NORMAL":
        draft.copy("timesteps.logit_mean", bias)
        draft.put("timesteps.logit_std", weight.value + 1, weight)
    elif distribution.value == "HEAVY_TAIL":
        draft.copy("timesteps.mode_scale", weight)


def _put_timestep_shift_and_range(draft: Draft, args: KeySection) -> None:
    shift = args.get("timestep_shift", float, 1.0)
    dynamic = args.get("dynamic_timestep_shifting", bool)
    is_dynamic = dynamic.value and draft.family not in (*UNET_FAMILIES, "sd3")  # for which OneTrainer ignores it
    if not is_dynamic:
        draft.copy("timesteps.shift", shift)
    dynamic.ignore("without timesteps.shift, the shift follows the image's size")

    lowest = args.get("min_noising_strength", float, 0.0)
    highest = args.get("max_noising_strength", float, 1.0)
    if lowest.value == 0 and highest.value == 1:
        args.ignore("min_noising_strength max_noising_strength")
        return
    draft.put("timesteps.range", [lowest.value, highest.value], lowest, highest)
    if draft.get("timesteps.shift") != 1:
        limit = lowest if lowest.value else highest
        limit.lose("the range is applied after the shift here, not before it")


def _put_prediction_type(draft: Draft, args: KeySection) -> None:
    zero_terminal_snr = args.get("rescale_noise_scheduler_to_zero_terminal_snr", bool)
    forces_v = args.get("force_v_prediction", bool)
    if zero_terminal_snr.value:
        draft.put("model.prediction_type", "v_prediction", zero_terminal_snr)
        draft.copy("model.zero_terminal_snr", zero_terminal_snr)
    elif forces_v.value:
        draft.put("model.prediction_type", "v_prediction", forces_v)
    else:
        draft.apply(args, [Switch("force_epsilon_prediction", "model.prediction_type", "epsilon")])


def _put_loss(draft: Draft, args: KeySection) -> None:
    mse = args.get("mse_strength", float, 1.0)
    huber = args.get("huber_strength", float, 0.0)
    if huber.value and not mse.value:
        draft.put("loss.kind", "huber", huber, mse)
        draft.copy("loss.huber_delta", args.get("huber_delta", float, 1.0))
    for strength in (mse, huber):
        if strength.value not in (0, 1):
            strength.lose("the loss is either mse or huber here, and has no factor")
    args.ignore("mse_strength huber_delta loss_weight_strength")

    weighting = args.get("loss_weight_fn", str, "CONSTANT")
    if weighting.value == "MIN_SNR_GAMMA" and draft.family in UNET_FAMILIES:
        gamma = args.get("loss_weight_strength", float, 5.0)
        draft.put("loss.min_snr_gamma", gamma.value, weighting, gamma)


def _put_output_dir(draft: Draft, args: KeySection) -> None:
    workspace = args.get("workspace_dir", Path)
    destination = args.get("output_model_destination", Path, "")
    run_name = PurePosixPath(destination.value).name.removesuffix(".safetensors")
    if workspace.value:
        draft.put_output_dir(workspace, run_name, destination)
    draft.put("export.title", run_name or None, destination)


@dataclass(frozen=True)
class _Interval:
    """The rule for an interval, whose unit is in a second key: `backup_after` has `backup_after_unit`."""

    name: Spellings
    our_key: str
    default: int
    default_unit: str

    def __call__(self, draft: Draft, args: KeySection) -> None:
        name = args.spelling(self.name)
        amount = args.get(name, float, self.default)
        unit = args.choice(f"{name}_unit", _TIME_UNITS, self.default_unit)
        amount.ignore()
        unit.ignore()
        if unit.value == "ALWAYS":
            draft.put(self.our_key, 1, unit)
        elif unit.value == "NEVER" or not amount.value:
            return
        elif unit.value == "EPOCH":
            draft.put(self.our_key, epochs_as_steps(draft, amount, self.our_key), amount, unit)
        elif unit.value == "STEP":
            draft.put(self.our_key, in_optimizer_steps(amount, _accumulation(args).value), amount, unit)
        elif self.our_key == "checkpoint.every":
            draft.put("checkpoint.every_minutes", amount.value * _MINUTES_IN_UNIT[unit.value], amount, unit)
        elif draft.put(self.our_key, _STEPS_IN_PLACE_OF_TIME, amount, unit):
            amount.lose(f"{self.our_key} counts steps, not time; {_STEPS_IN_PLACE_OF_TIME} stands in")


def _put_sample_interval(draft: Draft, args: KeySection) -> None:
    if draft.get("sample.prompts"):
        draft.apply(args, [_Interval("sample_after", "sample.every", default=10, default_unit="MINUTE")])
    else:
        args.ignore("sample_after* sample_skip_first non_ema_sampling")


def _ignore_unused_validation(draft: Draft, args: KeySection) -> None:
    if not args.get("validation", bool).value:
        args.ignore("validate_after validate_after_unit")


def _put_weight_dtype(draft: Draft, args: KeySection) -> None:
    key = _denoiser(draft, args).get("weight_dtype", str, "FLOAT_32")
    if key.is_off:  # in older files, which have one type for all parts
        key.ignore()
        key = args.get("weight_dtype", str, "FLOAT_32")
    dtype = key.value.strip().upper()
    if ours := _QUANTISED.get(dtype.removesuffix("_COMPRESSED")):
        draft.put("train.quantise", ours, key)
    elif dtype.startswith("GGUF"):
        key.lose("GGUF is widened to bf16 here; see train.quantise")
    elif draft.method == "full" and dtype == "BFLOAT_16":
        if draft.get("optimizer.name") == "adamw" and draft.get("train.precision") == "bf16":
            draft.put("train.stochastic_rounding", True, key)
        else:
            key.lose("trained weights are fp32 here, which takes more memory; see train.stochastic_rounding")


def _put_checkpointing_and_offloading(draft: Draft, args: KeySection) -> None:
    denoiser = _denoiser(draft, args)
    mode = inherited([denoiser, args], "gradient_checkpointing", object, True)
    draft.put("train.gradient_checkpointing", not mode.is_off, mode)
    if mode.value == "CPU_OFFLOADED":  # in older files, where this one key for all parts also turns offloading on
        draft.copy_if_on("train.offload_blocks", args.get("layer_offload_fraction", float))
    else:
        draft.copy_if_on("train.offload_blocks", denoiser.get("offload_fraction", float))
        args.ignore("enable_activation_offloading")
    args.ignore("layer_offload_fraction")


IMPORTER = Importer("OneTrainer", _recognises, _open_file, _rules(), _REASONS)
