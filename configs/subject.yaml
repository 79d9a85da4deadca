# One subject from about five photos, with SDXL. docs/first-lora.md goes through it.
output_dir: runs/subject
model:
  path: stabilityai/stable-diffusion-xl-base-1.0
  variant: fp16
data:
  sources:
    - path: photos
      caption: a photo of sks dog    # a rare word, then what the subject is
captions:
  trigger: sks
lora:
  rank: 8
train:
  epochs: 200                # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 600
  max_steps: 2000
  batch_size: 1
  global_batch_size: 2
validation:
  split: 0.2                 # one of five photos; 0 trains on all
  levels: 8
  every: 50
sample:
  prompts: [a photo of sks dog on a beach, an oil painting of sks dog]
  steps: 25
  every: 100
export:
  every: 100                 # a LoRA snapshot for each round of samples
checkpoint:
  every: 100
