import json

from hypothesis import given
from hypothesis import strategies as st

from pdserve.engine import devices


@given(st.permutations(range(8)), st.integers(1, 8))
def test_each_rank_gets_its_gpu_and_its_nic_and_sees_every_peer(shuffled, tp):
    chosen = devices.select(shuffled[:tp], 8)
    nics = json.dumps({gpu: f"nic{gpu}" for gpu in range(8)})
    mapping = json.loads(devices.ib_device_for(nics, chosen.order))
    assert sorted(chosen.order) == list(range(8))
    for rank, gpu in enumerate(shuffled[:tp]):
        device = chosen.base + rank * chosen.step
        assert (chosen.order[device], mapping[str(device)]) == (gpu, f"nic{gpu}")
