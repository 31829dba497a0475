"""Learners that train a user's network from replay."""
