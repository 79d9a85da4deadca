output_dir: out
model: {path: ../format-1/model}
data:
  resolution: 32
  bucket_step: 8
  sources:
    - {path: subject, repeats: 2}
    - {path: ../format-1/plain, regularisation: true}
captions: {trigger: sks}
cache: {path: cache, dtype: fp16}
lora: {rank: 2, targets: [attn2.to_v, attn1.to_q]}
train: {epochs: 1, min_steps: 8, max_steps: 20, batch_size: 2, global_batch_size: 4, log_every: 1, gradient_checkpointing: false}
optimizer: {lr: 0.3, schedule: cosine}
validation: {split: 0.3, levels: 2}
sample: {from_data: 1, every: 4, steps: 2}
export: {every: 4}
checkpoint: {every: 4, keep: 10}
report: {html: false}
