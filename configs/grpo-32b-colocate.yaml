# Multi-turn GRPO of all language weights of Qwen3-VL-32B, with ZeRO-3 and vLLM on the same GPUs.
# Hardware: 2 nodes of 8 80-GB GPUs, with about 400 GB of host memory each for the offload. `qvltrain plan` predicts
# 75 GiB on each GPU for conversations of 16,384 tokens; for up to 40,960, add parallel.sequence=2. It has run only at
# tiny size, on a CPU: try it with `qvltrain check-rollout` first. Bring prompts.jsonl, and a plugin.py that registers
# page_reward and page_scheduler as ms-swift's plugins do.
task: grpo
output_dir: runs/grpo-32b
model:
  path: Qwen/Qwen3-VL-32B-Instruct
data:
  train: [prompts.jsonl]
  val_ratio: 0.01
batch: {rows: 1} # one prompt a step, so one completion on each GPU
optim: {lr: 1.0e-6, warmup_ratio: 0.01}
parallel: {strategy: zero3}
trainer: {num_nodes: 2, devices: 8, precision: bf16-mixed, max_epochs: 2, val_check_interval: 100}
checkpoint: {every_n_steps: 1000, keep: 10}
grpo:
  plugins: [plugin.py]
  rewards: [page_reward]
  multi_turn_scheduler: page_scheduler
  num_generations: 16
  temperature: 1.0
  max_completion_length: 32768
  rollout:
    engine: vllm
    tensor_parallel: 4 # 16 GiB of weights on each GPU, which leaves room to gather the policy and for the cache
    max_model_len: 65536
    sleep_level: 2 # level 1 would copy to the host weights that the next sync overwrites
    offload_model: true
    offload_optimizer: true
