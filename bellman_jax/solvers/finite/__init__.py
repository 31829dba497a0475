"""Finite horizons, by backward induction."""
