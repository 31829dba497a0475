"""The fixed-point iteration of one member: its equation, certificate, methods and loop."""
