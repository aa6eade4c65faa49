# Eight GPUs, two to a worker. With two workers of each role, a restart drops no request.
model: Qwen/Qwen3-32B
name: qwen
prefill:
  count: 2
  tp: 2
  args: [--chunked-prefill-size, 16384]
decode:
  count: 2
  tp: 2
args: [--context-length, 32768]
gpu_budget: 8
