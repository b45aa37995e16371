"""Readers of slide files and feature files."""
