import pytest

from pdserve import quantities


@pytest.mark.parametrize(
    ("text", "meanings"),
    [
        ("32k", (32768, None, 32000)),
        ("32Ki", (32768, None, 32768)),
        ("1,024", (1024, None, None)),
        ("1.5M", (None, 3 << 19, 1.5e6)),
        ("80 GB", (None, 80 << 30, None)),
    ],
)
def test_a_unit_means_what_its_writer_means(text, meanings):
    notations = (quantities.TOKENS, quantities.MEMORY, quantities.SGLANG)
    assert tuple(quantities.parse(text, each) for each in notations) == meanings
