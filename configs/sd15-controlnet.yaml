# A ControlNet for Stable Diffusion 1.5. A new one needs tens of thousands of pairs.
# Put the images in ./data, each with its caption in a .txt file of the same name, and their conditions
# under the same names in ./conditions.
output_dir: runs/sd15-controlnet
model:
  path: stable-diffusion-v1-5/stable-diffusion-v1-5
data:
  resolution: 512
  sources:
    - path: data
      references: [conditions/]
captions:
  dropout: 0.5               # so that the ControlNet learns to read the condition alone
method: controlnet
# controlnet:
#   init_from: owner/name    # to go on from an existing one
train:
  epochs: 10                 # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 10000
  max_steps: 100000
  batch_size: 1
  global_batch_size: 8       # the same result on any number of GPUs; raise it to keep more than eight busy
optimizer:
  lr: 1.0e-5
  schedule: constant
  warmup_steps: 100
checkpoint:
  every: 1000
  keep: 3
export:
  dtype: bf16
sample:
  every: 1000
  from_data: 4               # prompts from the data set, unless you give your own:
  # pairs:
  #   - {prompt: a red house, references: [conditions/1.jpg], target: data/1.jpg}
