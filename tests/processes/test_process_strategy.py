"""Each unit test that takes the `strategy` or `background` fixture, with worker processes."""

from reruns import unit_tests_with

globals().update(unit_tests_with("strategy", "process"))
globals().update(unit_tests_with("background", "process"))
