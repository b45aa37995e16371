"""Features from omics matrices. A patient's features never depend on the other patients in a batch."""
