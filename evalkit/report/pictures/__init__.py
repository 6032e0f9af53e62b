"""Colours, the lanes of a timeline, and matplotlib plots."""
