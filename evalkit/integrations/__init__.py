"""evalkit inside other hosts: scripts, IPython, ignite and Lightning."""
