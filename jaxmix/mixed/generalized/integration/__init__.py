"""Integrating the random effects out more exactly than Laplace's approximation does, and deciding when to."""
