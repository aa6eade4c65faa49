model: org/tiny
engine: simulated
prefill: {count: 1}
decode: {count: 1}
args: --sim-step-ms 15 --max-running-requests 1
router: {port: 0}
