"""kohya's keys that need no conversion: those that we refuse, those that we copy, and those that we only report."""

from pathlib import Path

from trainer.commands.importing.keys import Leftovers
from trainer.commands.importing.refusals import EDITING_NAMES, NEGATIVE, Job, Refusal, by_model_name

NETWORK_KEYS = ("network_module", "network_dim", "network_alpha", "network_weights")

REFUSALS = (
    Refusal(Job.IMAGE_ADAPTER, "cond_emb_dim *lllite*"),
    Refusal(Job.IMAGE_ADAPTER, "network_module", "control_net"),
    Refusal(Job.INPAINTING, "train_inpainting"),
    Refusal(Job.TEXTUAL_INVERSION, "token_string init_word use_*_template"),
    Refusal(Job.SLIDER, "prompts_file"),
    Refusal(Job.SLIDER, "network_multiplier", NEGATIVE),
    Refusal(Job.TEXT_ENCODER_ALONE, "network_train_text_encoder_only"),
    Refusal(Job.VIDEO, "network_module", "lora_(wan|framepack|hv)"),
    Refusal(Job.FAMILY, "network_module", "lora_(lumina|hunyuan|anima)"),
    Refusal(Job.FAMILY, "model_type", "chroma"),
    Refusal(Job.FAMILY, "gemma2 byt5 qwen3 llm_adapter_path stage_c_checkpoint_path"),
    *by_model_name("pretrained_model_name_or_path"),
    *by_model_name("pretrained_model_name_or_path", EDITING_NAMES),
)

SAME_MEANING = (
    ("pretrained_model_name_or_path", Path, None, "model.path"),
    ("seed", int, None, "seed"),
    ("gradient_checkpointing", bool, None, "train.gradient_checkpointing"),
    ("max_grad_norm", float, None, "train.max_grad_norm"),
)

LEFTOVERS = Leftovers(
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
