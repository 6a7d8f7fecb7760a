"""Integrating out the random effects: rules, filters and the conditional intercepts. Arrays only."""
