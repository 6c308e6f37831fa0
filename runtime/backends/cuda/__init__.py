"""The back ends for an NVIDIA GPU."""
