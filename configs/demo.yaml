# A whole run that needs no download and no GPU. It ends with runs/demo/samples/grid.png.
demo: true                   # create the tiny model and the shapes below, and generate samples at the end
output_dir: runs/demo
model:
  path: runs/demo-inputs/model
data:
  resolution: 32
  bucket_step: 8
  sources:
    - path: runs/demo-inputs/shapes
cache:
  batch_size: 32
method: full                 # the tiny UNet starts from random weights, so a LoRA would have nothing to adapt
train:
  steps: 600
  batch_size: 16
  global_batch_size: 16
  log_every: 50
optimizer:
  lr: 2.0e-3
  schedule: cosine
  warmup_steps: 20
checkpoint:
  every: 200
sample:
  every: 200
  steps: 20
  guidance: 1                # the demo never trains on the empty prompt
  prompts: [a green triangle, a red circle]
