"""A replayed forward that is differentiated from outside."""
