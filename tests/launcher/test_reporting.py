import json
import sys

PROFILED = """
    import os
    from dpl_launcher import reporting
    rank = int(os.environ["RANK"])
    reporting.profile({"rank": rank}, [{"name": "x" * 100, "ts": n} for n in range(100_000)])
"""
COLLECTOR = """
    import json
    from dpl_launcher import job, mpi_library, options, restarts
    plan = job.plan_job(options.parse_options(["-np", "2", "profiled.py"]))
    result = restarts.run_job(plan, mpi_library.choose_mpi({}))
    profiles = [json.loads(rank.profile) for rank in result.ranks]
    print(json.dumps([[p["summary"], len(p["events"])] for p in profiles]))
"""


def test_large_profiles_reach_the_supervisor(local):
    local.write("profiled.py", PROFILED)
    job = local.spawn([sys.executable, local.write("collector.py", COLLECTOR)]).finish()
    assert json.loads(job.out) == [[{"rank": 0}, 100_000], [{"rank": 1}, 100_000]]


def test_without_dpl_run_reports_go_nowhere_and_signals_still_count(local):
    script = """
        import multiprocessing, signal, time
        from dpl_launcher import reporting
        reporting.stalled([1], "barrier", 60)
        reporting.profile({}, [])
        signal.signal(signal.SIGTERM, lambda *_: print("own handler"))
        print(reporting.supervised(), reporting.stop_requested())
        signal.raise_signal(signal.SIGTERM)
        print(reporting.stop_requested())
    """
    job = local.spawn([sys.executable, local.write("alone.py", script)]).finish()
    assert job.out == "False False\nown handler\nTrue\n"


def test_a_forked_worker_can_still_be_terminated(local):
    script = """
        import multiprocessing, time
        from dpl_launcher import reporting
        reporting.stop_requested()
        started = multiprocessing.Event()
        worker = multiprocessing.Process(target=lambda: (started.set(), time.sleep(600)))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
        print(worker.exitcode, reporting.supervised(), reporting.stop_requested())
    """
    assert local.run(local.write("worker.py", script)).out == "-15 True False\n"
