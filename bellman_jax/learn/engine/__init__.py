"""The scan that every learner runs on, with its batches, random numbers and hyperparameters."""
