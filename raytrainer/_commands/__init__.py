"""What the `raytrainer` command does with stored runs. None of it starts Ray."""
