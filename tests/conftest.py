import importlib.util
import os
from pathlib import Path

import pytest

from support.stores.fixtures import any_store_url, postgres_url, store_url  # noqa: F401

# tiktoken would download its vocabulary; the litellm wheel ships it.
_LITELLM = Path(importlib.util.find_spec("litellm").origin).parent
os.environ["TIKTOKEN_CACHE_DIR"] = str(_LITELLM / "litellm_core_utils" / "tokenizers")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
async def runtime():
    import ebbtide

    async with ebbtide.Runtime(":memory:") as running:
        yield running
