import pytest

from evalkit.metrics import kernels


@pytest.fixture(params=["cpu path", "device path"])
def path(request, monkeypatch):
    """Runs a test twice: the second time, CPU tensors take the code that a GPU would."""
    if request.param == "device path":
        monkeypatch.setattr(kernels, "uses_numpy", lambda tensor: False)
    return request.param
