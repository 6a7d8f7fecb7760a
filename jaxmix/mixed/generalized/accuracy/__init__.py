"""Measuring the error of an integral at a fit, and choosing the method and its nodes by that."""
