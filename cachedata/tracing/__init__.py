"""Finds a dataset's transforms, classifies their steps, and cuts each one at the call."""
