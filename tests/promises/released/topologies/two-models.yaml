# Two models behind one port. Requests are routed by their `model`.
models:
  - model: Qwen/Qwen3-32B
    prefill: {count: 1, tp: 2}
    decode: {count: 2, tp: 2}
    args: [--context-length, 32768]
  - model: Qwen/Qwen3-8B
    direct: {count: 2}
