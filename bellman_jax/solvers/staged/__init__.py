"""Long solves in stages, with progress and checkpoints."""
