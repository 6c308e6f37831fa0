"""What runs the network. Each back end is imported only when asked for."""
