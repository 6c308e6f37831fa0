"""Latency against peers, baselines and ablations."""
