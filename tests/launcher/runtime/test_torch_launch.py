import sys

import pytest

from dpl_launcher.errors import LaunchError
from dpl_launcher.runtime.mpi.rank_variables import read_launch, take_rank
from dpl_launcher.runtime.torch_launch import TorchLaunch, read_torch_launch

PLACE = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a"}


def test_a_place_is_read_with_torchruns_port_by_default():
    assert read_torch_launch(PLACE) == TorchLaunch(1, 2, "a", 29500, agent_serves=False)
    padded = {name: f" {value}\r" for name, value in (PLACE | {"MASTER_PORT": "80"}).items()}
    assert read_torch_launch(padded) == TorchLaunch(1, 2, "a", 80, agent_serves=False)


@pytest.mark.parametrize("variables", [{}, {"RANK": "0", "WORLD_SIZE": "1"}, {"WORLD_SIZE": ""}])
def test_a_process_is_alone_unless_others_show(variables):
    assert read_torch_launch(variables) is None


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"RANK": ""}, "2 processes, but without RANK this one cannot join"),
        ({"MASTER_ADDR": ""}, "without MASTER_ADDR"),
        ({"RANK": "2"}, "must be below 2"),
        ({"RANK": "-1"}, "RANK must be a whole number"),
        ({"WORLD_SIZE": "$(NODES)"}, "WORLD_SIZE must be a whole number"),
        ({"MASTER_PORT": "65536"}, "from 1 to 65535"),
        (
            {"WORLD_SIZE": "", "HOROVOD_SIZE": "2", "HOROVOD_GLOO_RENDEZVOUS_ADDR": "a"},
            "horovodrun started this job",
        ),
    ],
)
def test_several_processes_that_cannot_meet_are_refused(change, error):
    with pytest.raises(LaunchError, match=error):
        read_torch_launch(PLACE | change)


def test_a_taken_rank_is_hidden_until_a_launcher_gives_it_anew():
    environ = {"PALS_RANKID": "1"}
    take_rank(environ, 1, 2)
    environ |= PLACE  # as a script does for its own Gloo group
    assert (read_torch_launch(environ), read_launch(environ)) == (None, None)
    assert read_torch_launch(environ, fresh=True)
    assert read_torch_launch(environ | {"TORCHELASTIC_RUN_ID": "new"})
    assert read_torch_launch(environ | {"WORLD_SIZE": "3"})


@pytest.mark.parametrize(
    ("variables", "starter"),
    [
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}, "Cray's PALS"),
        ({"PALS_RANKID": "3"}, "Cray's PALS"),
        ({"ALPS_APP_PE": "1"}, "Cray's aprun"),
        ({"MV2_COMM_WORLD_RANK": "0", "MV2_COMM_WORLD_SIZE": "2"}, "mpirun_rsh"),
        ({"PMI_RANK": "1"}, "a PMI launcher"),
        ({"PMIX_RANK": "0", "PMIX_NAMESPACE": "job"}, "started for Open MPI"),
    ],
)
def test_no_starter_of_mpi_gives_worlds_of_one(local, variables, starter):
    code = "import dpl_launcher.runtime.mpi.start as m; m.start_mpi()"
    error = local.spawn([sys.executable, "-c", code], variables).finish(1).err
    assert starter in error and "dpl-run" in error


@pytest.mark.parametrize(
    ("address", "ranks_here", "expected"),
    [
        *[("localhost", "2", True), ("127.0.0.1", "2", True), ("127.0.0.1", "", True)],
        *[("localhost", "1", False), ("127.0.0.1", "1", False), ("localhost", "", False)],
        ("a", "2", False),
    ],
)
def test_the_store_keeps_to_loopback_unless_a_rank_may_call_from_elsewhere(
    address, ranks_here, expected
):
    variables = PLACE | {"MASTER_ADDR": address, "LOCAL_WORLD_SIZE": ranks_here}
    assert read_torch_launch(variables).is_on_loopback == expected
