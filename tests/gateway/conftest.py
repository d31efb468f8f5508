import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Google's SDK and the frameworks run on no other
