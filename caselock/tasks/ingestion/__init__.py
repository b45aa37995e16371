"""Receiving cases and outcomes: the inbox, validation, quarantine and the archive."""
