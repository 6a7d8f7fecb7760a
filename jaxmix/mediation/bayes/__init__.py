"""Priors, the sampler and its diagnostics."""
