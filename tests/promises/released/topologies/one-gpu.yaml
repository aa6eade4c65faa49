# Prefill and decode on a single card: to try it out, not to gain speed.
model: Qwen/Qwen3-0.6B
prefill: {count: 1}
decode: {count: 1}
share_gpus: true
gpu_budget: 1
