"""`stale=True`: what a graph has baked in of the host's state."""
