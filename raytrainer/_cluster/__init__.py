"""Ray: the worker actors, their membership, and the Ray Data feed."""
