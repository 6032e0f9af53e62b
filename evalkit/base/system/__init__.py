"""The process and its machine: cores, files, descriptors, frames, the GIL and Ctrl-C."""
