"""Eliminating the random effects, in the way that a design's structure makes cheapest."""
