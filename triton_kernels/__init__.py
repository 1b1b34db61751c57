"""Many copies of any layouts in one launch. Importing this package does not import Triton."""

from .copy import Copy, Pad
from .copy_plan import CopyPlan
from .loading import TritonUnavailable
from .table import Tuning

__all__ = ["Copy", "CopyPlan", "Pad", "TritonUnavailable", "Tuning"]
