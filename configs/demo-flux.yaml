# The demo with FLUX.1's architecture and flow matching. It ends with runs/demo-flux/samples/grid.png.
demo: true
demo_family: flux1
output_dir: runs/demo-flux
model:
  path: runs/demo-inputs/flux
  max_tokens: 8              # the captions have three words
data:
  resolution: 32
  bucket_step: 8
  sources:
    - path: runs/demo-inputs/shapes
cache:
  batch_size: 32
method: full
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
