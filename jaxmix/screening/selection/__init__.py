"""Choosing the terms of one response or of a batch."""
