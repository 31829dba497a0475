"""What every layer stands on: pytrees, input conversion, reductions, loops and the batch schedule."""
