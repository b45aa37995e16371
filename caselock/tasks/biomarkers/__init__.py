"""Measure the biomarkers of files and of a study's cases, and train the networks that segment slides."""
