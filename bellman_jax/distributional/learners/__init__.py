"""Return distributions from samples, on the loops of `learn`."""
