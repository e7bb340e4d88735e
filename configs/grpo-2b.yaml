# Qwen3-VL-2B learns to reason and answer about pictures, with rollouts from the built-in engine.
# Hardware: one 80 GB GPU; `qvltrain plan` predicts 62 GiB.
task: grpo
output_dir: runs/grpo-2b
model:
  path: Qwen/Qwen3-VL-2B-Instruct
  freeze: [vision, aligner]
data:
  train: [prompts.jsonl] # rows of messages, images and solution
  val_ratio: 0.01
  system: Think inside <think></think>, then give only the final answer inside <answer></answer>.
  max_length: 2048
  image_max_tokens: 1024
batch: {rows: 8} # prompts; each gets num_generations completions
optim: {lr: 1.0e-6, warmup_ratio: 0.01}
trainer: {max_epochs: 1, val_check_interval: 100}
checkpoint: {every_n_steps: 100}
grpo:
  rewards: [accuracy, format]
  reward_weights: [1.0, 0.5]
  num_generations: 8
  max_completion_length: 256
  beta: 0.0
  rollout: {engine: builtin}
