"""Learners that hold a table."""
