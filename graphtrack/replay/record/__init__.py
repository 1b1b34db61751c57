"""Watching a call: the warm-up, and the capture, which ends in a `Trace`."""
