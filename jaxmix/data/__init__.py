"""Frames to checked arrays."""
