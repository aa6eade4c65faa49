import pytest

pytest.register_assert_rewrite("batch_support")


@pytest.fixture
def scripted():
    from batch_support import Scripted

    with Scripted() as server:
        yield server
