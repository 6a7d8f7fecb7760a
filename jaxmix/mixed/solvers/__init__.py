"""The routes from a linear mixed model's design to its criterion, the choice among them, and its equations."""
