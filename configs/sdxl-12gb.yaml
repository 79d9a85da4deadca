# A LoRA for Stable Diffusion XL for a GPU with 12 GB.
# Put the images in ./data, each with its caption in a .txt file of the same name.
output_dir: runs/sdxl-lora
model:
  path: stabilityai/stable-diffusion-xl-base-1.0
  variant: fp16              # half the download, and the base is held in 16 bits anyway
data:
  resolution: 1024
  bucket_step: 64
  sources:
    - path: data
      # caption: a photo of sks dog    # for images that have none
cache:
  batch_size: 1              # the encoders must fit in GPU memory too
method: lora
lora:
  rank: 16
  targets: [to_q, to_k, to_v, to_out.0, ff.net.0.proj, ff.net.2]
train:
  epochs: 100                # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 500
  max_steps: 4000
  batch_size: 1
  global_batch_size: 4       # the same result on any number of GPUs; raise it to keep more than four busy
  gradient_checkpointing: auto   # in as few blocks as the free memory allows
optimizer:
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 75
checkpoint:
  every: 250
  keep: 3
export:
  every: 250                 # snapshots, for `steadytune compare`
sample:
  every: 250
  images: 2
  from_data: 2               # prompts from the data set, unless you give your own:
  # prompts: [a photo of sks dog on a beach]
