"""The loader: order, prefetch, workers and device transfer."""
