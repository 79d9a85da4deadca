# A LoRA for Krea 2. Train the base model, and use the LoRA with Turbo too. Its frozen weights take 26 GB.
# Put the images in ./data, each with its caption in a .txt file of the same name.
output_dir: runs/krea2-lora
model:
  path: krea/Krea-2-Raw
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
  batch_size: 1
  global_batch_size: 4       # the same result on any number of GPUs; raise it to keep more than four busy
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
