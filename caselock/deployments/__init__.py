"""Where flows run: a Prefect server that is private to the workspace, or the one that is configured."""
