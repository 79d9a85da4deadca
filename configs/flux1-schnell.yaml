# A LoRA for FLUX.1-schnell. Its frozen weights take 24 GB.
# The training adapter keeps its distillation to four steps from wearing off. Samples and exports leave it out.
# Put the images in ./data, each with its caption in a .txt file of the same name.
output_dir: runs/flux1-schnell-lora
model:
  path: black-forest-labs/FLUX.1-schnell
  max_tokens: 256            # as it was trained; give the pipeline max_sequence_length=256 too
  training_adapter: ostris/FLUX.1-schnell-training-adapter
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
