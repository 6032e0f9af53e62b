import pytest


@pytest.fixture(params=["numpy path", "device path"])
def path(path):
    """numba takes long to compile, so tests/heavy/metrics/test_numba_path.py has the third."""
    return path
