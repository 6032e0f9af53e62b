"""A simulated GPU, and everyday loops that run on it or on a real one.

Tensors stay on the CPU and keep their values. The simulation gives each a device, and makes the
host wait, and memory run out, where a real card would.

A copy from pageable memory waits for the stream, the launch queue blocks at 1,024 entries, and each
thread has a current device. A kernel's time follows its arithmetic, with tf32 4 times and 16 bits 8
times as fast as float32. So its figures test the profiler's logic, and predict no card's speed.
"""
