output_dir: out
seed: 0
method: lora
demo: false
demo_family: sdxl
model:
  path: model
  base: null
  vae: null
  revision: null
  variant: null
  prediction_type: v_prediction
  zero_terminal_snr: false
  guidance: null
  clip_skip: 1
  max_tokens: null
data:
  sources:
  - path: masked
    caption: null
    repeats: 2
    weight: 1.0
    regularisation: false
    generate: 0
    mask: masks
    several_captions: false
    folder_repeats: true
    image_column: null
    caption_column: null
    split: null
    subset: null
    revision: null
  - path: plain
    caption: null
    weight: 0.5
    regularisation: false
    generate: 0
    mask: null
    several_captions: false
    folder_repeats: true
    image_column: null
    caption_column: null
    split: null
    subset: null
    revision: null
  resolution: 32
  extra_resolutions: []
  flip: true
  crops: 2
  bucket_step: 8
  max_aspect_ratio: 4.0
  background: white
  max_skipped: 0.5
captions:
  trigger: null
  prefix: null
  suffix: null
  shuffle_tags: true
  tag_dropout: 0.0
  keep_tags: 0
  variants: 2
  dropout: 0.25
cache:
  path: cache
  name: default
  encode_on: all
  captions: true
  batch_size: null
  vae_tile: null
  dtype: fp16
  vae_dtype: fp32
  text_encoder_dtype: auto
  shard_mb: 64.0
  mirror: null
  mirror_gb: 50.0
storage:
  timeout: 30.0
  patience: 300.0
lora:
  kind: lora
  rank: 2
  alpha: 2.0
  rank_stabilised: false
  targets:
  - attn1.to_q
  - attn2.to_v
  ranks: {}
  factor: null
  text_encoder: false
  init_from: null
train:
  steps: 8
  epochs: null
  batch_size: 2
  global_batch_size: 4
  precision: fp32
  compile: false
  cuda_graphs: false
  attention: auto
  fp8_products: false
  deterministic: false
  gradient_checkpointing: false
  quantise: none
  offload_blocks: 0.0
  stochastic_rounding: false
  max_grad_norm: 1.0
  log_every: 1
timesteps:
  distribution: auto
  logit_mean: 0.0
  logit_std: 1.0
  mode_scale: 1.29
  shift: null
  range:
  - 0.0
  - 1.0
loss:
  kind: mse
  huber_delta: 0.1
  min_snr_gamma: null
  noise_offset: 0.0
optimizer:
  name: adamw
  lr: 0.3
  schedule: cosine
  warmup_steps: 0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  lora_plus: 1.0
  text_encoder_lr: null
  d_coef: 1.0
ema:
  decay: 0.9
  on_cpu: false
checkpoint:
  every: 2
  keep: 10
  allow_data_change: false
validation:
  split: 0.1
  max_images: 64
  levels: 2
  every: null
export:
  every: null
  dtype: fp32
  averaged: true
  merged: false
  single_file: false
  title: null
  trigger_words: []
  push_to: null
  private: true
sample:
  prompts:
  - a photo
  every: 4
  negative_prompt: null
  images: 1
  height: null
  width: null
  steps: 2
  guidance: null
  parallel: prompts
report:
  html: false
  trackers: []
  project: steadytune
distributed:
  strategy: ddp
  offload: none
  shard_size: null
  deepspeed_config: null
  timeout: 600.0
  stall_timeout: 1800.0
  heartbeat_timeout: 60.0
  probe: true
  probe_timeout: 60.0
  fallback: true
