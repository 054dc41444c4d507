"""One worker's computation. It knows torch, and nothing of Ray, storage or epochs."""
