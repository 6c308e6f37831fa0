"""Scan in, scan out."""
