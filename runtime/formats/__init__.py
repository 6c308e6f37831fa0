"""Reading and writing scans, and what a file declares about itself."""
