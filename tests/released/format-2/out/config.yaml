output_dir: out
seed: 0
method: lora
demo: false
demo_family: sdxl
callbacks: {}
model:
  path: ../format-1/model
  family: null
  base: null
  vae: null
  text_encoders: {}
  revision: null
  variant: null
  prediction_type: v_prediction
  zero_terminal_snr: false
  guidance: null
  clip_skip: 1
  max_tokens: null
  reference_resolution: null
  expert: null
  image_to_video: false
  distilled: auto
  training_adapter: null
data:
  sources:
  - path: subject
    caption: null
    repeats: 2
    share: null
    validation: false
    weight: 1.0
    regularisation: false
    generate: 0
    mask: null
    references: []
    several_captions: false
    folder_repeats: true
    image_column: null
    caption_column: null
    split: null
    subset: null
    revision: null
    metadata: null
    encoding: null
    include_all: false
  - path: ../format-1/plain
    caption: null
    share: null
    validation: false
    weight: 1.0
    regularisation: true
    generate: 0
    mask: null
    references: []
    several_captions: false
    folder_repeats: true
    image_column: null
    caption_column: null
    split: null
    subset: null
    revision: null
    metadata: null
    encoding: null
    include_all: false
  resolution: 32
  extra_resolutions: []
  frames: []
  fps: null
  max_clips: 4
  flip: false
  crops: 1
  bucket_step: 8
  max_aspect_ratio: 4.0
  background: white
  max_skipped: 0.5
captions:
  trigger: sks
  prefix: null
  suffix: null
  shuffle_tags: false
  tag_dropout: 0.0
  keep_tags: 0
  keep_separator: null
  replace: {}
  variants: 8
  dropout: 0.0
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
  dropout: 0.0
  rank_stabilised: false
  targets:
  - attn1.to_q
  - attn2.to_v
  ranks: {}
  factor: null
  text_encoder: false
  init_from: null
controlnet:
  init_from: null
  layers: 4
  single_layers: 10
train:
  steps: 8
  epochs: null
  min_steps: null
  max_steps: null
  max_minutes: null
  batch_size: 2
  global_batch_size: 4
  precision: fp32
  compile: false
  cuda_graphs: false
  attention: auto
  fp8_products: false
  token_routing: 0.0
  token_routing_margins:
  - 2
  - 2
  deterministic: false
  gradient_checkpointing: false
  quantise: none
  offload_blocks: 0.0
  stochastic_rounding: false
  max_grad_norm: 1.0
  log_every: 1
timesteps:
  distribution: auto
  sampling: random
  logit_mean: 0.0
  logit_std: 1.0
  mode_scale: 1.29
  shift: null
  range:
  - 0.0
  - 1.0
loss:
  kind: mse
  plugin: null
  options: {}
  huber_delta: 0.1
  min_snr_gamma: null
  noise_offset: 0.0
optimizer:
  name: adamw
  lr: 0.3
  schedule: cosine
  warmup_steps: 0
  min_lr: 0.0
  restarts: 0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  lora_plus: 1.0
  text_encoder_lr: null
  d_coef: 1.0
ema:
  decay: null
  on_cpu: false
checkpoint:
  every: 4
  every_minutes: null
  keep: 10
  allow_data_change: false
  start_from: null
validation:
  split: 0.3
  max_images: 64
  levels: 2
  every: null
  averaged: false
export:
  every: 4
  dtype: fp32
  averaged: true
  merged: false
  single_file: false
  title: null
  trigger_words: []
  push_to: null
  private: true
sample:
  prompts: []
  references: []
  pairs:
  - prompt: sks, a photo 1
    references: []
    target: null
  from_data: 1
  every: 4
  negative_prompt: null
  images: 1
  height: null
  width: null
  frames: null
  steps: 2
  guidance: null
  scheduler: null
  karras_sigmas: false
  averaged: false
  parallel: prompts
  warmup_steps: 1
  patches: null
report:
  html: false
  trackers: []
  project: steadytune
  profile: null
distributed:
  strategy: ddp
  offload: none
  shard_size: null
  context_parallel: 1
  gradient_dtype: fp32
  deepspeed_config: null
  timeout: 600.0
  stall_timeout: 1800.0
  heartbeat_timeout: 60.0
  rescue_timeout: 120.0
  probe: true
  probe_timeout: 60.0
  fallback: true
