"""Results as HTML, text and spreadsheets. Nothing here computes a statistic."""
