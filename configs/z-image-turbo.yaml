# A LoRA for Z-Image-Turbo, which is distilled to eight steps. Its frozen weights take 12 GB.
# Put the images in ./data, each with its caption in a .txt file of the same name.
output_dir: runs/z-image-turbo-lora
model:
  path: Tongyi-MAI/Z-Image-Turbo
  # Active only in training, so that the LoRA leaves the distillation alone.
  training_adapter: ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors
data:
  resolution: 1024
  sources:
    - path: data
      # caption: a photo of sks dog    # for images that have none
method: lora
lora:
  rank: 16
  alpha: 16
train:
  steps: 1500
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
  dtype: bf16
