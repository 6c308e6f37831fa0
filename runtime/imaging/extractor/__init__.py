"""The brain extractor: three small networks, and what they are shown."""
