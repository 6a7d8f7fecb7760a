"""The likelihood in NumPy, with each distinct subject, covariate row and run of visits evaluated once.

The sizes of these tables depend on the responses, so nothing here is compiled. A function returns its value with a
pullback, which takes the derivatives of the log-likelihood in that value to those in the function's arguments.
"""
