"""Finds or fills the cache of the recorded route.

Its entries are keyed by content, so any such cache is right for any dataset. What has to be found out is only
whether it holds what this one loads.
"""
