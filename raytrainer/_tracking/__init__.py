"""Reporters: the console, MLflow, and the status file in a run's folder."""
