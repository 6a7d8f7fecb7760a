"""Inference that exists only for linear mixed models."""
