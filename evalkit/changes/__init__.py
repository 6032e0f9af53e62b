"""The ways to make a pass faster, and how to borrow a model without leaving a trace."""
