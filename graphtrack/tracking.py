"""The name under which graphtrack 0.1 exported these."""

from graphtrack.checker import Tracker, install, track

__all__ = ["Tracker", "install", "track"]
