# Real prefill/decode serving on any x86-64 Linux machine, with no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
name: smol
prefill: {count: 1}
decode: {count: 1}
device: cpu
