"""Each unit test that takes the `path` fixture, with the compiled kernels."""

from reruns import unit_tests_with

globals().update(unit_tests_with("path", "numba path", indirect=True))
