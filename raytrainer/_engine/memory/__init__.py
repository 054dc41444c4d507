"""Computes the memory that workers need for weights, gradients and optimizer state, without allocating it."""
