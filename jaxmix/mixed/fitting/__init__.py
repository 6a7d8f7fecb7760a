"""Maximizing a mixed model's likelihood: starts, descents and boundaries."""
