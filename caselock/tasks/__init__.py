"""The steps. Each takes a `Study`, runs in-process and returns a frozen result."""
