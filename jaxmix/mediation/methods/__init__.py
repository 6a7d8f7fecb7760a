"""The ways from estimates to intervals: the posterior, the bootstrap, Monte Carlo draws and Sobel's test."""
