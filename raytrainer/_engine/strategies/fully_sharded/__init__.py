"""The strategy in which each large weight is held once across the workers: the mode "fully_sharded"."""
