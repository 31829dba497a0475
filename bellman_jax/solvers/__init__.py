"""Solvers: the public calls, their solutions and failures, and the one derivative rule."""
