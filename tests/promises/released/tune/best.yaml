# The best layout that tune found: 17 requests/s within the SLO.
model: org/tiny
name: tiny
args: [--sim-step-ms, '100', --max-running-requests, '1']
engine: simulated
gpu_budget: 1
router: {port: 0}
direct: {count: 1, tp: 1}
