model: org/tiny
engine: simulated
direct: {count: 1}
gpu_budget: 1
args: --sim-step-ms 100 --max-running-requests 1
router: {port: 0}
