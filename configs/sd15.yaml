# A LoRA for Stable Diffusion 1.5. A 2.x model needs only its own path and resolution.
# Put the images in ./data, each with its caption in a .txt file of the same name.
output_dir: runs/sd15-lora
model:
  path: stable-diffusion-v1-5/stable-diffusion-v1-5
data:
  resolution: 512
  sources:
    - path: data
      # caption: a photo of sks dog    # for images that have none
method: lora
lora:
  rank: 16
  alpha: 16
train:
  steps: 1500
  batch_size: 2
  global_batch_size: 4       # the same result on any number of GPUs; raise it to keep more than two busy
optimizer:
  lr: 1.0e-4
  schedule: cosine
  warmup_steps: 75
checkpoint:
  every: 250
  keep: 3
