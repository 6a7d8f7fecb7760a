"""From named columns and options to numbered, standardized variables and named effects."""
