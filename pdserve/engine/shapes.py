"""What a model's files say, for the defaults that depend on it."""

import functools

from pdserve.errors import PdserveError
from pdserve.sizing.shape import Shape


@functools.lru_cache
def of(folder: str | None) -> Shape:
    """All is unknown until the files are here, or if they cannot be read, which preflight says."""
    if not folder or "://" in folder:
        return Shape()
    from pdserve.sizing import source  # slow to import, and only workers on GPUs need it

    try:
        return source.read_shape(folder, quick=True)
    except (PdserveError, OSError):
        return Shape()
