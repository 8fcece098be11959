import pytest

from diskvjp._streams import arrays


@pytest.fixture
def small_blocks(monkeypatch):
    """Each chunk is a block of its own, as those of real files are."""
    monkeypatch.setattr(arrays, "_LEAST_BLOCK_BYTES", 1)
