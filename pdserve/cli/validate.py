import dataclasses

from pdserve.cli.options import Device, Engine, File, Json, print_json
from pdserve.errors import TopologyError


def run(file: File, device: Device = None, engine: Engine = None, as_json: Json = False) -> None:
    """Check a topology file, without touching hardware."""
    from pdserve.topology.loader import load_topology

    try:
        topology = load_topology(file, device=device, engine=engine)
    except TopologyError as error:
        if as_json:
            print_json({"ok": False, "problems": list(map(dataclasses.asdict, error.problems))})
        raise
    if as_json:
        workers = [
            {"id": w.worker_id, "role": w.role, "gpu_ids": w.gpu_ids} for w in topology.workers
        ]
        print_json({"ok": True, "problems": [], "model": topology.model_name, "workers": workers})
        return
    used = sum(worker.tp_size for worker in topology.workers)
    unit = "GPUs" if topology.device == "cuda" else "CPU slots"
    print(f"ok: {topology.model_name} on {used} of {topology.total_gpu_budget} {unit}")
    for worker in topology.workers:
        print(f"  {worker.worker_id:<11} {','.join(map(str, worker.gpu_ids))}")
