"""Action rules, and the Bellman operators made of them."""
