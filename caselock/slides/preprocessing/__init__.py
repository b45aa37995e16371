"""Tissue detection, tiling and quality checks."""
