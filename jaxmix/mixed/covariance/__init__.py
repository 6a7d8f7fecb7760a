"""The covariances of the random effects and of the residuals."""
