"""One rank's program: makes the call that lies in a folder, and leaves its result there."""

import linecache
import os
import pickle
import sys
from pathlib import Path

import cloudpickle


def main(folder: Path) -> None:
    rank, size = os.environ["RANK"], int(os.environ["WORLD_SIZE"])
    with (folder / "call").open("rb") as file:
        callers_path, sources = pickle.load(file)
        _import_as_the_caller(callers_path)
        linecache.cache.update(sources)
        function, args, kwargs = pickle.load(file)
    result = function(*args, **kwargs)
    try:
        pickled = cloudpickle.dumps((size, result))
    except Exception as error:
        error.add_note("The function's result cannot be pickled, so it cannot be returned.")
        raise
    (folder / rank).write_bytes(pickled)


def _import_as_the_caller(callers_path: list[str]) -> None:
    """Only what the job has added to PYTHONPATH comes earlier, as dpl's Horovod must."""
    given = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    added = [folder for folder in given if folder not in callers_path]
    own = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    sys.path[:] = [*added, *callers_path, *own]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
