"""Training the brain extractor: `python -m ptrt.training.extractor --help`."""
