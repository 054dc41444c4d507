"""Reading data and predicting on a Ray cluster."""
