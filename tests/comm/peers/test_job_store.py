"""Messages in torch's store: their size, their order, and what is left of them."""

import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dpl
from dpl import messages
from dpl.comm import world
from dpl.comm.peers.job_store import PIECE_BYTES, JobStore, Mailbox
from support.ranks import on_ranks


@pytest.fixture
def server():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60))


def test_mail_past_the_stores_limit_comes_whole_in_small_values_and_leaves_no_key(server):
    store = JobStore(server)
    mailbox, keys = Mailbox(store, "mail"), server.num_keys()
    letters = [random.Random(size).randbytes(size) for size in (0, 9 << 20, 5 << 20, 1)]
    for letter in letters:
        Mailbox.post(store, "mail", messages.dumps(letter))
    assert max(len(server.get(key)) for key in server.list_keys()) < 2 * PIECE_BYTES
    assert list(mailbox.read()) == letters
    assert (list(mailbox.read()), server.num_keys()) == ([], keys)


def test_a_sender_that_stops_midway_holds_up_no_other():
    store = JobStore(dist.HashStore())
    mailbox, number = Mailbox(store, "mail"), store.add("mail", 1)
    Mailbox.post(store, "mail", messages.dumps("quick"))
    assert list(mailbox.read()) == ["quick"]
    store.put(f"mail/{number}", "slow")
    assert list(mailbox.read()) == ["slow"]


def test_looking_at_an_empty_mailbox_does_not_fill_a_file_store(tmp_path):
    mailbox = Mailbox(JobStore(dist.FileStore(str(file := tmp_path / "store"), 1)), "mail")
    size = file.stat().st_size
    assert [list(mailbox.read()) for _ in range(3)] == [[]] * 3
    assert file.stat().st_size == size


@pytest.mark.parametrize("key", ["dpl/mail", "dpl/mail/1"])
def test_a_strangers_bytes_are_named(server, key):
    store = JobStore(server)
    mailbox = Mailbox(store, "mail")
    Mailbox.post(store, "mail", messages.dumps("letter"))
    store.has("mail")  # a write returns before the server has it
    server.set(key, "<not from this job>")
    with pytest.raises(dpl.DplError, match="outside the job"):
        list(mailbox.read())


def test_a_lost_server_is_told_without_torchs_stacks(capfd):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    store = JobStore(dist.TCPStore("127.0.0.1", server.port))
    store._server._socket.shutdown(0)  # as a proxy would, which is no loss
    assert not store.has("key")
    del server
    with pytest.raises(dist.DistError):
        store.has("key")
    assert "frame #" not in capfd.readouterr().err


@on_ranks("3-gloo")
def test_groups_and_resets_leave_no_keys_behind():
    def keys_after(rounds):
        for _ in range(rounds):
            group = dpl.new_group(range(3))
            assert dpl.allreduce(torch.ones(1), group=group) == 3
            group.free()
            dpl.reset()
        dpl.barrier()
        keys = [key for key in store.list_keys() if not key.startswith("mail/")]
        dpl.barrier()
        return keys

    store = world.engine().job.peers.store.torchs
    assert len(keys_after(1)) == len(keys_after(3))
