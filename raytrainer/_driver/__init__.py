"""The epoch loop, recovery and callbacks. It knows nothing of Ray or MLflow."""
