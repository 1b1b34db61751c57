"""`track()`: hazards in graphs that the program captures by itself."""

from graphtrack.checker.tracker import Tracker, install, track

__all__ = ["Tracker", "install", "track"]
