"""Checks for workshops: of the attendee's set-up, and of their exercises."""
