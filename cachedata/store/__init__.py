"""One record layout, and the stores that hold records."""
