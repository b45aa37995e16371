"""Attention-based multiple-instance learning: the model, its training loop and its heatmaps."""
