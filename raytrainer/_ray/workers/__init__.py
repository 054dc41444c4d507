"""Workers as Ray actors: starting them, watching them and calling them."""
