"""Private torch and Triton interfaces, tested in tests/compat. The kernels stand alone, and make their own calls."""

import warnings

import torch

from graphtrack.errors import GraphtrackWarning

OLDEST, NEWEST = (2, 11), (2, 16)


def check_version(version: str) -> None:
    """Warn if `version` is a torch whose private interfaces graphtrack was not tested against."""
    release = tuple(int(part) for part in version.split(".")[:2])
    if not OLDEST <= release <= NEWEST:
        message = "graphtrack is tested with torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
        warnings.warn(f"{message}, and this is torch {version}.", GraphtrackWarning, stacklevel=2)


check_version(str(torch.__version__))
