"""Makes batches: takes stored records through the live steps, and collates them."""
