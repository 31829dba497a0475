"""The operators' fixed points, with bounds and derivatives."""
