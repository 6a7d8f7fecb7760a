"""What a fit reports: notes, marginal probabilities, plots, and tests against smaller models."""
