"""evalkit inside other hosts: scripts, IPython, ignite, Lightning and Hugging Face's Trainer."""
