# Qwen3-VL-8B, the whole language model trained on packs of 24,576 tokens with channel losses, under ZeRO-3 and
# sequence parallelism: the job that failed in ms-swift#7204. Hardware: 2 nodes of 8 GPUs with 80 GB; `qvltrain plan`
# predicts 74 GiB on each. At this size only one simulated rank has run. Start it with `qvltrain slurm`, or with
# torchrun on each node (docs/distributed.md).
task: sft
output_dir: runs/sft-8b-2x8-zero3
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  freeze: [vision, aligner]
data:
  train: [train.jsonl] # a row's "channel" names the loss that it is logged under
  max_length: 24576
batch:
  tokens: 196608 # one full pack for each of the 8 pairs of GPUs
  micro_tokens: 24576
optim: {lr: 1.0e-5, warmup_ratio: 0.05}
parallel: {strategy: zero3, sequence: 2}
trainer: {num_nodes: 2, devices: 8, precision: bf16-mixed}
