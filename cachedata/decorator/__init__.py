"""`@accelerated`: swaps the loaders that a training function is called with."""
