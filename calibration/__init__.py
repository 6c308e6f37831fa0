"""INT8 graphs from real scans, behind an accuracy gate."""
