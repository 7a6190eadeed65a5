"""What `cachedata check` tries, and its report."""
