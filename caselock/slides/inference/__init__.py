"""Building, optimising and running tile encoders."""
