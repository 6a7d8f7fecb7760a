"""Generalized estimating equations: the marginal regression alone, with a working correlation and a sandwich."""
