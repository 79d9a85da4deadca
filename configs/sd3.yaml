# A LoRA for Stable Diffusion 3.5 Medium, which is gated on the hub. Large and SD3 Medium need only another path.
# Put the images in ./data, each with its caption in a .txt file of the same name.
output_dir: runs/sd3-lora
model:
  path: stabilityai/stable-diffusion-3.5-medium
data:
  resolution: 1024
  sources:
    - path: data
      # caption: a photo of sks dog    # for images that have none
method: lora
lora:
  rank: 16
train:
  epochs: 100                # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 500
  max_steps: 4000
  batch_size: 2
  global_batch_size: 4       # the same result on any number of GPUs; raise it to keep more than two busy
optimizer:
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 75
checkpoint:
  every: 250
  keep: 3
export:
  every: 250                 # snapshots, for `steadytune compare`
  dtype: bf16
sample:
  every: 250
  images: 2
  from_data: 2               # prompts from the data set, unless you give your own:
  # prompts: [a photo of sks dog on a beach]
