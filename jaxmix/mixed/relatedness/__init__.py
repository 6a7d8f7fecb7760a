"""Known relationships among the levels of a grouping factor: kinship, phylogeny and pedigrees."""
