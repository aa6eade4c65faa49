# No split: four ordinary workers behind the router.
model: Qwen/Qwen3-8B
direct: {count: 4}
gpu_budget: 4
