"""What can be learnt from the arguments and the outputs of a model's calls."""
