"""The response families: links, log densities and samplers, for every model that has a binary or count response."""
