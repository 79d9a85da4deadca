# A LoRA for Qwen-Image-Edit-2509, also called Plus. Its frozen weights take 41 GB.
# Put the edited images in ./data, each with its instruction in a .txt file of the same name, and the originals
# under the same names in ./before.
output_dir: runs/qwen-image-edit-2509-lora
model:
  path: Qwen/Qwen-Image-Edit-2509
data:
  resolution: 1024
  sources:
    - path: data
      references: [before/]  # add a folder for each further reference
method: lora
lora:
  rank: 16
train:
  epochs: 40                 # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 1000
  max_steps: 5000
  batch_size: 1
  global_batch_size: 4       # the same result on any number of GPUs; raise it to keep more than four busy
optimizer:
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 100
checkpoint:
  every: 250
  keep: 3
export:
  every: 250                 # snapshots, for `steadytune compare`
  dtype: bf16
sample:
  every: 250
  from_data: 4               # prompts from the data set, unless you give your own:
  # pairs:
  #   - {prompt: make it snow, references: [before/1.jpg], target: data/1.jpg}
