"""The two distributional Bellman operators of a model."""
