"""torchmetrics objects, merged exactly over workers and restarts."""
