"""Which mixed models contain which, and the null distributions of the likelihood ratios between them."""
