# KV over RDMA, or not at all: the start fails rather than use TCP.
model: Qwen/Qwen3-32B
prefill: {count: 1, tp: 2, gpus: [0, 1]}
decode: {count: 1, tp: 2, gpus: [2, 3]}
transfer:
  backend: mooncake
  force_rdma: true
  # Each GPU's nearest NIC, as `nvidia-smi topo -m` shows it. One name, or a list, also works.
  ib_device: {0: mlx5_0, 1: mlx5_1, 2: mlx5_2, 3: mlx5_3}
gpu_budget: 4
