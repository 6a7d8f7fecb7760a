"""The response families: links, log densities and samplers, for every model whose response is not normal."""
