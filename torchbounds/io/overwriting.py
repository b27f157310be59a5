"""The rule for an output that the user names: what is there stays, unless they say otherwise."""

import os
from collections.abc import Iterable
from pathlib import Path


def require_free(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse to write over an input or a folder, and without `overwrite` over anything.

    A folder among the inputs is read as a whole, so a new file in it would change that input.
    """
    for given in inputs:
        if given.is_dir() and given.resolve() in (path.parent.resolve() / path.name).parents:
            raise ValueError(f"{path} lies in the input folder {given}; write it elsewhere")
        if path.exists() and given.exists() and path.samefile(given):
            raise ValueError(f"writing {path} would overwrite the input {given}; give another name")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(
            f"{path} already exists; give another name, or replace it with --overwrite "
            "(in Python, overwrite=True)"
        )
