"""`dpl.run` in the cells of a real Jupyter kernel."""

import os
import re

import psutil
import pytest
from jupyter_client import KernelManager

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("jupyter")]
SECONDS = 200


class Notebook:
    def __init__(self, manager, client, folder):
        self.manager, self.client, self.folder = manager, client, folder

    def cell(self, code, on_output=lambda text: None):
        """Returns the reply and all output. `on_output` gets the output so far, as it grows."""
        pieces = []

        def receive(message):
            if message["msg_type"] == "stream":
                pieces.append(message["content"]["text"])
                on_output("".join(pieces))

        reply = self.client.execute_interactive(code, output_hook=receive, timeout=SECONDS)
        return reply["content"], "".join(pieces)

    def assert_nothing_is_left(self):
        assert psutil.Process(self.manager.provisioner.pid).children(recursive=True) == []
        assert list((self.folder / "tmp").glob("*dpl*")) == []


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "tmp").mkdir()
    (folder / "beside.py").write_text("SCALE = 10\n")
    manager = KernelManager(connection_file=str(folder / "kernel.json"))
    variables = {"TMPDIR": str(folder / "tmp"), "IPYTHONDIR": str(folder / "ipython")}
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    manager.start_kernel(cwd=str(folder), env=environment | variables)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(SECONDS)
        notebook = Notebook(manager, client, folder)
        assert notebook.cell("import os, time, torch, dpl, beside")[0]["status"] == "ok"
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


TRAINING = """
class Net(torch.nn.Linear):
    pass

def trained(model, opt, x):
    (beside.SCALE * model(x)).square().mean().backward()
    opt.step()
    return model

def train(model):
    print("waiting on rank", dpl.rank())
    while not os.path.exists("seen"):
        time.sleep(0.02)
    opt = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model)
    return dpl.rank(), trained(model, opt, data.chunk(2)[dpl.rank()])

data, model = torch.randn(8, 3), Net(3, 1)
results = dpl.run(train, model, np=2)
trained(model, torch.optim.SGD(model.parameters(), 0.01), data)
for _, result in results:
    torch.testing.assert_close(result.state_dict(), model.state_dict())
print([(rank, type(result) is Net) for rank, result in results])
"""


def test_a_cell_shows_the_output_while_the_ranks_run_and_gets_their_results(notebook):
    def let_them_go_on(output):
        if output.count("waiting on rank") == 2:
            (notebook.folder / "seen").touch()

    reply, output = notebook.cell(TRAINING, let_them_go_on)
    assert reply["status"] == "ok", reply
    assert output.endswith("[(0, True), (1, True)]\n")
    notebook.assert_nothing_is_left()


def test_the_error_shows_the_faulty_ranks_traceback_with_the_cells_lines(notebook):
    notebook.cell("def fail():\n    quotient = 1 / (1 - dpl.rank())\n    dpl.barrier()")
    reply, _ = notebook.cell("dpl.run(fail, np=2)")
    assert reply["ename"] == "DplError"
    report = r"(?s)rank 1 on \S+ raised ZeroDivisionError.*line 2, in fail\s+quotient = 1 / \("
    assert re.search(report, reply["evalue"]) and "PeerError" not in reply["evalue"]
    assert notebook.cell("import sys; print(sys.last_value.ranks)")[1] == "(1,)\n"
    notebook.assert_nothing_is_left()


def test_an_interrupt_ends_the_job_and_the_kernel_goes_on(notebook):
    job = []

    def interrupt(output):
        if output.count("started") == 2 and not job:
            job.extend(psutil.Process(notebook.manager.provisioner.pid).children(recursive=True))
            notebook.manager.interrupt_kernel()

    notebook.cell(
        "def hang():\n    print('started')\n    time.sleep(300) if dpl.rank() else dpl.barrier()"
    )
    reply, output = notebook.cell("dpl.run(hang, np=2)", interrupt)
    assert reply["ename"] == "KeyboardInterrupt" and "dpl-run: interrupted" in output
    assert len(job) > 2 and [process for process in job if process.is_running()] == []
    notebook.assert_nothing_is_left()
    assert notebook.cell("print(dpl.is_initialized())")[1] == "False\n"
