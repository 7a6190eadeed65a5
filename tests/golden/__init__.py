"""What release 9e0ca4d stored and yielded. `record.py` wrote the files in `recorded/`."""
