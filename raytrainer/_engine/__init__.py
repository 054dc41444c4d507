"""One training step on one worker. It uses torch, and knows nothing of Ray or the driver."""
