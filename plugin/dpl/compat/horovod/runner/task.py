"""One rank of `horovod.run`: makes the call that lies in a folder, and leaves its result there."""

import os
import pickle
import sys
from pathlib import Path

import cloudpickle


def main(folder: Path) -> None:
    rank, size = os.environ["RANK"], int(os.environ["WORLD_SIZE"])
    with (folder / "call").open("rb") as file:
        # The caller's modules, without this folder; and still dpl's Horovod before any other.
        first = os.environ["PYTHONPATH"].split(os.pathsep)[0]
        sys.path[:] = [first, *pickle.load(file), *sys.path[1:]]
        function, args, kwargs = pickle.load(file)
    (folder / rank).write_bytes(cloudpickle.dumps((size, function(*args, **kwargs))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
