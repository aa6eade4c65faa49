# A split and ordinary workers of one model. Both take traffic, and either side can carry it alone.
model: Qwen/Qwen3-8B
prefill: {count: 1}
decode: {count: 2}
direct: {count: 1}
gpu_budget: 4
