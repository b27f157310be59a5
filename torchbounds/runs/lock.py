"""One writer to a run folder at a time. The system drops the lock however its holder ends."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_held: set[tuple[int, Path]] = set()  # with the thread, which may take its own lock again


@contextlib.contextmanager
def locked(
    run: str | os.PathLike[str] | None,
    from_leader: Callable[[Callable[[], None]], None] = lambda take: take(),
    name: str = ".lock",
) -> Iterator[None]:
    """Hold a run's folder, or raise ValueError at once if another job does.

    The folder is made if need be, and is then removed again if nothing was stored in it.
    """
    with contextlib.ExitStack() as stack:
        if run is not None:
            folder = Path(run).parent if Path(run).is_file() else Path(run)
            from_leader(lambda: _take(folder, name, stack))
        yield


def _take(folder: Path, name: str, stack: contextlib.ExitStack) -> None:
    import filelock

    path = folder.resolve() / name
    claim = threading.get_ident(), path
    if claim in _held or (folder.exists() and not os.access(folder, os.W_OK)):
        return  # A read-only run can still be shown.
    if path.is_symlink() or (path.exists() and path.stat().st_size):  # Ours is always empty.
        raise ValueError(f"{folder} holds another program's {name}; choose a new folder")
    missing = list(itertools.takewhile(lambda above: not above.exists(), path.parents))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(lock := filelock.FileLock(path, timeout=0))
    except filelock.Timeout:
        raise ValueError(
            f"{folder} is in use by another job; wait for it to end, or choose a new folder"
        ) from None
    _held.add(claim)

    @stack.callback
    def tidy() -> None:
        _held.remove(claim)
        with contextlib.suppress(OSError):  # On Windows, releasing the lock removes its file.
            path.unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for made in missing:
                made.rmdir()
