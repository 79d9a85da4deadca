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
  rank: 4
train:
  epochs: 100                # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 200
  max_steps: 2000
  batch_size: 4
  global_batch_size: 4
timesteps:
  sampling: importance       # the same objective, in fewer steps
optimizer:
  lr: 1.0e-3
checkpoint:
  every: 100
export:
  every: 100                 # snapshots, for `steadytune compare`
sample:
  every: 100
  images: 4
  steps: 30
