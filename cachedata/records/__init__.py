"""One sample as bytes: the layout of a record, its encoder and its decoder."""
