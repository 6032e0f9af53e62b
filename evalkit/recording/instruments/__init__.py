"""Each file here is an instrument that starts with the profile. None may import torch."""
