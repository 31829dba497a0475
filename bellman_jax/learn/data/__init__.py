"""Draws logs, and reads returns and models off them."""
