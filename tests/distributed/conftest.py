import pytest

from tests.distributed.ranks import close_pools


@pytest.fixture(scope="package", autouse=True)
def pools():
    yield
    close_pools()
