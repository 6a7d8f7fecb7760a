"""From a frame to the panel, the regressions and the parameters of a marginalized model."""
