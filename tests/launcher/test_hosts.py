"""The test hosts themselves, on whose link other tests and the benchmark rely."""

import time

import pytest

SEND = "import dpl_launcher.runtime.mpi.start as m; m.start_mpi().Bcast(bytearray(5_000_000))"


@pytest.mark.slow
def test_the_link_counts_bytes_and_keeps_to_its_rate(cluster):
    cluster.hosts.limit_rate("20mbit")
    before, began = cluster.hosts.link_bytes(), time.monotonic()
    cluster.run("-H", "n1,n2", "python", "-c", SEND)
    assert time.monotonic() - began > 1.8
    assert 5_000_000 < cluster.hosts.link_bytes() - before < 7_000_000
