"""Small reimplementations of the methods that the paper compares with. docs/ablations.md says how each differs."""
