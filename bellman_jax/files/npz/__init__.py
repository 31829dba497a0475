"""The .npz format, which keeps models, games and solutions whole."""
