# The demo of an editing model: a tiny Kontext learns to recolour shapes. It ends with runs/demo-edit/samples/grid.png.
demo: true
demo_family: flux1-kontext
output_dir: runs/demo-edit
model:
  path: runs/demo-inputs/kontext
  max_tokens: 8              # the instructions have three words
  reference_resolution: 32
data:
  resolution: 32
  bucket_step: 8
  sources:
    - path: runs/demo-inputs/edits
      references: [before]   # 0001.png is made from 0001.before.png, as 0001.txt says
cache:
  batch_size: 32
method: full
train:
  steps: 1500
  batch_size: 16
  global_batch_size: 16
  compile: false
  log_every: 100
optimizer:
  lr: 2.0e-3
  schedule: cosine
  warmup_steps: 50
checkpoint:
  every: 500
sample:
  every: 500
  steps: 20
  guidance: 1
  from_data: 2
