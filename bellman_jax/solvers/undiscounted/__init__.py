"""Infinite horizons with no discount: total reward, reachability and average reward."""
