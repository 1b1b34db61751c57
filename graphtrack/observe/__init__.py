"""Observing a run: ops, Triton launches, deaths, source lines and holders. It makes a `Recording`."""
