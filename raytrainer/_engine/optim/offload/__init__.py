"""`Cluster(offload_optimizer=True)`: optimizer state rests in host memory, and visits the GPU piece by piece."""
