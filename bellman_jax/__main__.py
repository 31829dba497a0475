"""`python -m bellman_jax` is the `bellman-jax` command."""

import sys

from bellman_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
