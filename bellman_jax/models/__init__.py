"""Models: how they are stored, built and checked."""
