"""Which rows make which step, and getting them to a worker. No Ray, and no torch."""
