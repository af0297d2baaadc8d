"""Faster ways to evaluate standard layers, on their own weights. Any workload can use them."""
