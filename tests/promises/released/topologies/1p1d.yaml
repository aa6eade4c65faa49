# The smallest split: one prefill and one decode, on two GPUs.
model: Qwen/Qwen3-8B
prefill: {count: 1}
decode: {count: 1}
gpu_budget: 2
