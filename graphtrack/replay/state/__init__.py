"""The places where a call could find a value, and the walk that finds them."""
