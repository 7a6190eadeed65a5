"""The lmdb and zarr back ends."""
