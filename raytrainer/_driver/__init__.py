"""The epoch loop and its decisions, and the worker that it directs. No Ray, and no MLflow."""
