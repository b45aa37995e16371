"""Training a model, and locking it with its thresholds."""
