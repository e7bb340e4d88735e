# Qwen3-VL-Embedding-2B, every weight trained, 16 pairs a step, with MRL: the job that ran out of memory in
# ms-swift#9885. It needs no memory setting. Hardware: one 80 GB GPU, filled to 75 GiB; on several, raise batch.rows.
task: embedding
output_dir: runs/embedding-2b-mrl
model:
  path: Qwen/Qwen3-VL-Embedding-2B
  freeze: []
data:
  train: [pairs.jsonl]
  max_length: 1024
  image_max_tokens: 900 # leaves room for text within max_length
  drop_last: true
batch: {rows: 16}
optim: {lr: 5.0e-5, warmup_ratio: 0.05}
trainer: {max_epochs: 5}
embedding:
  mrl_dims: {2048: 1.0, 1024: 1.0, 512: 1.0, 256: 1.0}
