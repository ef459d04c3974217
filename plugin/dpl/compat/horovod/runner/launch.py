"""What `horovodrun` runs."""

import sys

from dpl_launcher import cli


def run_commandline() -> None:
    if status := cli.main(["--horovod", *sys.argv[1:]]):
        sys.exit(status)


if __name__ == "__main__":
    run_commandline()
