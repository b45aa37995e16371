"""A model outside a workspace: one file that is saved, described, and used to score new patients."""
