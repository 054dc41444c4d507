"""Sends a run to MLflow, and fetches checkpoints back."""
