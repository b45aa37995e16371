"""Frozen pydantic models: settings, locks, records and results."""
