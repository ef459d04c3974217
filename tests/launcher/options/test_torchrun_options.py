import pytest

from dpl_launcher.errors import LaunchError
from dpl_launcher.options import parser, torchrun_options
from dpl_launcher.options.settings import Settings


def parse(line):
    return parser.parse([*line.split(), "train.py"], torchrun_options.OPTIONS, Settings())


def test_the_usual_line_for_one_host_is_understood():
    settings = parse("--nnodes=1:1 --node_rank=0 --rdzv_backend=c10d --rdzv-endpoint localhost:0")
    assert (settings.host_count, settings.program.argv) == (1, ["train.py"])
    assert [note.split()[0] for note in settings.notes] == [
        "--rdzv_backend",
        "--rdzv-endpoint",
    ]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [("--nnodes 1:4", "--min-np"), ("--tee 3", "--output-filename")],
)
def test_what_would_change_the_job_is_refused_with_the_remedy(line, remedy):
    with pytest.raises(LaunchError, match=remedy):
        parse(line)
