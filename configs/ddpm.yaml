# A LoRA for a small pretrained model that needs no GPU and no captions. Put a few photos of one subject in ./data.
output_dir: runs/ddpm-lora
model:
  path: google/ddpm-cifar10-32
data:
  max_aspect_ratio: 1        # the stock pipeline generates squares
  flip: true
  sources:
    - path: data
method: lora
lora:
  rank: 8
train:
  epochs: 100                # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 300
  max_steps: 2000
  batch_size: 4
  global_batch_size: 4
  log_every: 20              # a mean over fewer samples shows mostly which timesteps they drew
optimizer:
  lr: 5.0e-3
  schedule: cosine
  warmup_steps: 10
checkpoint:
  every: 100
export:
  every: 100                 # snapshots, for `steadytune compare`
sample:
  every: 100
  images: 4
  steps: 30
