"""The linear system of a policy's chain, and the ways to solve it."""
