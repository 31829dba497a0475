"""Where experience comes from: a model, a user's functions or a log, each as a `World`."""
