"""Maximizing the likelihood on ever finer rules, and the covariance of the estimates."""
