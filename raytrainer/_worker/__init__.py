"""What a worker does when the driver tells it to: join, train, validate, save and restore."""
