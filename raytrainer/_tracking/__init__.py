"""MLflow and the console."""
