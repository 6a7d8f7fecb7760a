"""The runs of an experiment: factors, terms, the fold-over split, and what they can detect."""
