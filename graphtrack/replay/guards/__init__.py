"""What must be as it was for a graph to be replayed."""
