import pytest

from evalkit.metrics.kernels import choice


@pytest.fixture(params=["numpy path", "numba path", "device path"])
def path(request, monkeypatch):
    """Runs a test three times. The last time, CPU tensors take the code that a GPU would."""
    if request.param == "device path":
        monkeypatch.setattr(choice, "uses_numpy", lambda tensor: False)
    elif request.param == "numba path":
        assert choice.compiled_for(choice.WORTH_COMPILING) is not None
        monkeypatch.setattr(choice, "WORTH_COMPILING", 1)
    else:
        monkeypatch.setattr(choice, "compiled_for", lambda size: None)
    return request.param
