"""The methods that integrate the random effects out more exactly than Laplace, and which designs allow them."""
