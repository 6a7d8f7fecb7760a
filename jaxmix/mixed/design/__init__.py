"""The groupings of a design, how they nest, and which variances they identify."""
