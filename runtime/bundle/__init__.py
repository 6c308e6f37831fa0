"""A model as files: its manifest, graphs, probe and classifier."""
