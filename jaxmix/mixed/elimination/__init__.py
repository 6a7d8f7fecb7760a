"""Eliminating the random effects from cross-products: arrays only, for linear and generalized models alike."""
