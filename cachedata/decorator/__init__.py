"""`@accelerated`, which swaps the loaders that a training function is called with."""
