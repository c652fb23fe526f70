import pytest

from samerun import kernels


@pytest.fixture(params=["compiled", "numpy"])
def either_kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernels, "native", None)
    elif kernels.native is None:
        pytest.skip("the C kernel is not built")


@pytest.fixture
def small_units(monkeypatch):
    """Small tensors then take the paths of large ones: many units, of many chunks."""
    for module in ("core.reader", "checkpoints.scan", "checkpoints.pair"):
        monkeypatch.setattr(f"samerun.{module}.UNIT_BYTES", 2048)
    monkeypatch.setattr("samerun.core.reader.CHUNK_BYTES", 512)
    monkeypatch.setattr("samerun.core.reader.LARGEST_CHUNK_BYTES", 1024)
    monkeypatch.setattr("samerun.checkpoints.pair.LARGEST_CHUNK_BYTES", 1024)
    monkeypatch.setattr("samerun.storage.strided._CHEAP_GAP_BYTES", 8)
    monkeypatch.setattr("samerun.checkpoints.pair._CHUNK_ITEMS", 40)
    monkeypatch.setattr("samerun.checkpoints.order._TILE_ITEMS", 400)
