# The demo of a video model: a tiny Wan learns to move shapes as it is told. It needs the extra `video`, and ends with
# runs/demo-video/samples/grid.png, and with clips that play in runs/demo-video/report.html.
demo: true
demo_family: wan
output_dir: runs/demo-video
model:
  path: runs/demo-inputs/wan
  max_tokens: 8              # the captions have three words
data:
  resolution: 32
  bucket_step: 8
  frames: [9]
  fps: 8
  sources:
    - path: runs/demo-inputs/moving
cache:
  batch_size: 32
method: full
train:
  steps: 2000
  batch_size: 16
  global_batch_size: 16
  compile: false
  log_every: 200
optimizer:
  lr: 2.0e-3
  schedule: cosine
  warmup_steps: 50
checkpoint:
  every: 500
sample:
  every: 1000
  steps: 20
  guidance: 1                # the demo never trains on the empty prompt
  prompts: [yellow moves left, blue moves down]
