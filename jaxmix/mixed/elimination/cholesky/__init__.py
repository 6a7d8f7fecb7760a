"""A supernodal sparse Cholesky factor with its selected inverse, in NumPy and LAPACK."""
