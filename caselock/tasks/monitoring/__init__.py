"""Comparing decisions with outcomes: the stopping rule, drift, alarms and the reports."""
