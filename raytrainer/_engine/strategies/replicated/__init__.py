"""The strategy in which every worker holds all weights: the modes "main" and "sharded"."""
