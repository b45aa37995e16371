"""What people do to a study and its record: modes, verification, audits, exports and backups."""
