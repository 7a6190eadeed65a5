"""Keeps a JPEG's coefficients entropy-coded, so that any box of it decodes alone, to libjpeg's very pixels.

`codec.py` is the way in. Nothing here knows of records or stores.
"""
