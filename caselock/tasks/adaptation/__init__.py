"""Adapt an encoder to the slides of a study, and compare encoders."""
