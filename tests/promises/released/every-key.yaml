version: 1
model: org/model
name: served
revision: v2
prefill: {count: 2, tp: 2, gpus: "0,1,2,3", ep: 1, args: --chunked-prefill-size 64, env: {A: p}}
decode: {count: 2, tp: 2, gpus: [7, 6, 5, 4], ep: 1, args: {enable-metrics: yes}, env: [A=d]}
direct: {count: 1, tp: 1, gpus: 8, ep: auto, args: [--page-size, 16], env: {A: 010}}
transfer: {backend: Mooncake, force_rdma: true, ib_device: [mlx5_0, mlx5_1], role_switch: false}
args: --context-length 32k
env: {B: no}
trust_remote_code: true
rebalance: {min_prefill: 2, min_decode: 2, window: 1m, cooldown: 0.5h}
device: cpu
engine: sglang
launcher: exec
spare: true
gpu-budget: 9
share_gpus: true
waive: gpu-busy, driver
router:
  host: 0.0.0.0
  port: 8080
  implementation: smg
  args: --policy round_robin
  api_key: $KEY
  allow_unauthenticated: true
admin: {port: 8081}
ports: {prefill: 40000, decode: 41000, direct: 42000, bootstrap: 43000}
timeouts: {stall: 1, cpu_only: 2s, proof: 3m, drain: 4h}
health: {interval: 1, hang: 7, tolerance: 0, max_restarts: 3, stable: 4, reconcile: 5}
