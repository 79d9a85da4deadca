output_dir: out
model: {path: model}
data:
  resolution: 32
  bucket_step: 8
  flip: true
  crops: 2
  sources:
    - {path: masked, mask: masks, repeats: 2}
    - {path: plain, weight: 0.5}
captions: {shuffle_tags: true, variants: 2, dropout: 0.25}
cache: {path: cache, dtype: fp16}
lora: {rank: 2, targets: [attn2.to_v, attn1.to_q]}
train: {steps: 8, batch_size: 2, global_batch_size: 4, log_every: 1, gradient_checkpointing: false}
optimizer: {lr: 0.3, schedule: cosine}
ema: {decay: 0.9}
validation: {split: 0.1, levels: 2}
sample: {prompts: [a photo], every: 4, steps: 2}
checkpoint: {every: 2, keep: 10}
report: {html: false}
