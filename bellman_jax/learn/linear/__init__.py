"""Values that are linear in features: from samples, and exactly on a model."""
