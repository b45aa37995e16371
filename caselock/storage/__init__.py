"""The workspace on disk: the DuckDB ledger, its audit chain and the model store. All SQL is here."""
