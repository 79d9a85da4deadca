# A LoRA for Qwen-Image, for a GPU with 16 GB. Its text encoder is offloaded while preprocessing.
# Put the images in ./data, each with its caption in a .txt file of the same name.
output_dir: runs/qwen-image-lora
model:
  path: Qwen/Qwen-Image
data:
  resolution: 1024
  sources:
    - path: data
      # caption: a photo of sks dog    # for images that have none
cache:
  batch_size: 1              # the encoders must fit in GPU memory too
method: lora
lora:
  rank: 16
train:
  epochs: 100                # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 500
  max_steps: 4000
  batch_size: 1
  global_batch_size: 4       # the same result on any number of GPUs; raise it to keep more than four busy
  quantise: nf4              # needs the extra `quantise`
  offload_blocks: 0.25       # takes about 5 GB of host memory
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
