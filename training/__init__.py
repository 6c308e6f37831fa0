"""Paired data, losses and the training loop."""
