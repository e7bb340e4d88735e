# Qwen3-VL-Reranker-2B with LoRA: each query ranks one positive against up to seven negatives.
# Hardware: one GPU; `qvltrain plan` predicts 20 GiB. This config has not been run on one.
task: reranker
output_dir: runs/reranker-2b-lora
model:
  path: Qwen/Qwen3-VL-Reranker-2B
  lora: {rank: 16, alpha: 32}
data:
  train: [pairs.jsonl]
  val: [pairs-val.jsonl]
  max_length: 4096
  image_max_tokens: 1280
batch: {rows: 16, micro_tokens: 8192}
optim: {lr: 1.0e-4, warmup_ratio: 0.05}
trainer: {val_check_interval: 200}
checkpoint: {monitor: val/ndcg}
reranker: {loss: listwise}
