"""Tests, intervals and marginal means for any family. They take estimates and callables, and never a fit."""
