# Full fine-tuning of Stable Diffusion XL's UNet, for thousands of images or more.
# Its fp32 weights, gradients and Adam state take 41 GB on each GPU, and each checkpoint 31 GB on disk.
# Put the images in ./data, each with its caption in a .txt file of the same name.
output_dir: runs/sdxl-full
model:
  path: stabilityai/stable-diffusion-xl-base-1.0
data:
  resolution: 1024
  bucket_step: 64
  sources:
    - path: data
cache:
  dtype: fp16                # 0.26 MB an image and 0.32 MB a caption, half of fp32
method: full
train:
  epochs: 10                 # the length follows the data, within these bounds; `--set train.steps=N` fixes it
  min_steps: 1000
  max_steps: 50000
  batch_size: 4
  global_batch_size: 32      # the same result on any number of GPUs; raise it to keep more than eight busy
optimizer:
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 200
checkpoint:
  every: 500
  keep: 2
sample:
  every: 500
  from_data: 4               # prompts from the data set, unless you give your own:
  # prompts: [a photo of sks dog on a beach]
