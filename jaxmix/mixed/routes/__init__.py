"""From the rows of a linear mixed model to the few sums that its criterion needs, by the design's structure."""
