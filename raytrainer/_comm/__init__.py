"""Process groups, and the transports and buffers that carry tensors between workers."""
