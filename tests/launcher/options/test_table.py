import pytest

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.table import SECTIONS, parse_options
from dpl_launcher.runtime.hosts import Host


def parse(text):
    return parse_options([*text.split(), "train.py"])


@pytest.mark.parametrize(
    "spellings",
    [
        ["-np 4", "-n 4", "--np 4", "--n=4", "-c 4"],
        ["-N 2", "-npernode 2", "-ppn 2", "--nproc_per_node=2", "--map-by ppr:2:node"],
        ["-H a:2,b", "--host a:2,b", "-hosts a:2,b", "-host a:2 -host b"],
        ["--hostfile h", "-hostfile h", "-machinefile h", "-f h"],
        ["-x K=a=b", "-genv K a=b", "-genv K=a=b"],
        ["--bind-to none", "-bind-to none", "--bind-to=NONE"],
        ["--tag-output", "-tag-output", "-l", "--output tag"],
        ["--output-filename logs", "--output dir=logs"],
        ["-p 22", "--ssh-port 22"],
        ["--rsh rsh", "-launcher-exec rsh", "--mca plm_rsh_agent rsh"],
        ["--map-by slot:PE=4", "--cpus-per-proc 4"],
    ],
)
def test_spellings_mean_the_same(spellings):
    first, *others = map(parse, spellings)
    assert first != parse("")
    assert others == [first] * len(others)


def test_no_spelling_is_taken_twice():
    options = [option for section in SECTIONS.values() for option in section]
    names = [name.lstrip("-") for option in options for name in option.spellings.split()]
    assert len(names) == len(set(names))


def test_options_end_at_the_program_and_start_again_after_a_colon():
    settings = parse_options("-n 1 -H a a.py -n 5 -- : -n 2 -env K -1 -m b -x".split())  # noqa: SIM905
    first, second = settings.programs
    assert (first.count, first.hosts, first.argv) == (1, [Host("a")], ["a.py", "-n", "5", "--"])
    assert (second.count, second.environment, second.argv) == (2, {"K": "-1"}, ["-m", "b", "-x"])


def test_variables_are_exported_by_pattern(monkeypatch):
    monkeypatch.setenv("TEST_ONE", "1")
    monkeypatch.setenv("TEST_TWO", "")
    assert parse("-x TEST_*").environment == {"TEST_ONE": "1", "TEST_TWO": ""}


@pytest.mark.parametrize(
    "text", ["--rank-by core", "-x NEVER_SET", "--bind-to socket", "--map-by socket:span"]
)
def test_what_is_not_followed_to_the_letter_is_noted(text):
    assert parse(text).notes[0].startswith(text.split()[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--hostfiel h", "unknown option --hostfiel. Did you mean --hostfile?"),
        ("-np4", "Did you mean -np?"),
        ("--zzzzzz", "See dpl-run --help"),
        ("-np -1", "-np -1: must be a whole number of at least 1"),
        ("-np train.py", "must be a whole number"),
        ("--timeout nan", "must be a number of seconds"),
        ("-p 70000", "from 1 to 65535"),
        ("--tag-output=1", "takes no value"),
        ("--rankfile f", "not supported; use --hostfile"),
        ("--map-by dist", "must be node"),
        ("-x =1", "not the name of a variable"),
        ("-i absent", "no such file"),
        ("--show-ranks 0,,1", "--show-ranks 0,,1: must be a list of ranks, such as 0 or 0,4-7"),
        ("--show-ranks -1", "must be a list of ranks"),
        ("--show-ranks=", "must be a list of ranks"),
        ("--show-ranks 0,7-4", "7-4 runs backwards"),
        ("--mca", "--mca needs NAME VALUE"),
    ],
)
def test_bad_options_are_named(text, message):
    with pytest.raises(LaunchError) as error:
        parse(text)
    assert message in str(error.value)
