"""The report channel admits this job's ranks alone."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import auth
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.options.table import parse_options
from dpl_launcher.plan.job import plan_job
from dpl_launcher.supervisor.rank_state import RankState
from dpl_launcher.supervisor.startup.connections import Connections


@pytest.fixture
def supervisor(monkeypatch):
    monkeypatch.setattr("signal.set_wakeup_fd", lambda *_, **__: None)  # pytest's own stays
    loop, heard = EventLoop(), []
    ranks = [RankState(number, "localhost") for number in range(2)]
    job = plan_job(parse_options(["-np", "2", "true"]), {})
    connections = Connections(loop, job, ranks, lambda r, m: heard.append((r.number, m["kind"])))

    def serve_during(function, *arguments):
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(function, *arguments)
            while not future.done():
                loop.run_once(0.01)
        loop.run_once(0.01)
        return future.result()

    variables = connections.variables
    yield variables["DPL_SUPERVISOR"], bytes.fromhex(variables["DPL_SECRET"]), serve_during, heard
    connections.close()


def test_only_a_rank_with_the_secret_gets_in_and_only_once(supervisor):
    address, secret, serve_during, heard = supervisor
    with pytest.raises(LaunchError, match="turned away"):
        serve_during(auth.connect, address, bytes(32), 0)
    assert heard == []
    links = [serve_during(auth.connect, address, secret, rank) for rank in (1, 1, 2)]
    serve_during(lambda: [link.send("hello") for link in links])
    assert heard == [(1, "connected"), (1, "hello")]


def test_a_silent_or_babbling_stranger_holds_nobody_up(supervisor):
    address, secret, serve_during, heard = supervisor
    with socket.socket(socket.AF_UNIX) as silent, socket.socket(socket.AF_UNIX) as babbling:
        for stranger in (silent, babbling):
            stranger.connect("\0" + address[1:])
        babbling.sendall(b"GET / HTTP/1.1\r\n" * 100)
        with serve_during(auth.connect, address, secret, 0).socket:
            assert heard == [(0, "connected")]


def test_an_agent_does_not_trust_a_listener_without_the_secret():
    def impostor():
        for _ in range(2):
            with server.accept()[0] as connection:
                connection.sendall(bytes(48))
                connection.recv(1024)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=impostor, daemon=True).start()
        address = f"{server.getsockname()[1]},127.0.0.1"
        with pytest.raises(LaunchError, match="not this job's supervisor"):
            auth.connect(address, b"secret", 0)
