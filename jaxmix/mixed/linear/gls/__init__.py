"""Linear models whose residuals are correlated or differ in variance, and those with no random term."""
