# Full tuning of Qwen3-VL-2B's language model. Hardware: one 80 GB GPU, of which it uses 62 GiB.
task: sft
output_dir: runs/sft-2b-full
model:
  path: Qwen/Qwen3-VL-2B-Instruct
  freeze: [vision, aligner]
data:
  train: [train.jsonl]
  max_length: 8192
  image_max_tokens: 2048
batch: {tokens: 32768}
optim: {lr: 1.0e-5, warmup_ratio: 0.05}
trainer: {max_epochs: 1, logger: [tensorboard]}
