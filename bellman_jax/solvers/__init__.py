"""Solvers: the fixed-point loop, its certificate, and the linear algebra of its steps."""
