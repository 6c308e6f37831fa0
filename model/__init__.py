"""Networks, the Brownian bridge and its sampler, in PyTorch."""
