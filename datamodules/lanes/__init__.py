"""Road videos and their lanes."""
