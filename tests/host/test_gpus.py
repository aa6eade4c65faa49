import pytest

from pdserve.host import gpus


@pytest.mark.parametrize(
    ("value", "entries"), [("", []), ("-1", []), ("2, 0", ["2", "0"]), ("0,-1,1", ["0"])]
)
def test_a_mask_ends_at_its_first_invalid_entry(value, entries):
    assert gpus.inherited_mask({"CUDA_VISIBLE_DEVICES": value}) == entries
