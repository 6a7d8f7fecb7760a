"""Simulation studies of any model: simulate, fit and summarize over a grid of scenarios."""
