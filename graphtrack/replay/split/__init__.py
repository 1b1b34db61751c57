"""Where to cut a function that does not fit one graph, and running its parts."""
