"""Figures. Matplotlib is slow to import, so a module that uses it is imported when a figure is drawn."""
