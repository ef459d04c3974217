import sys


def test_without_dpl_run_reports_go_nowhere_and_signals_still_count(local):
    script = """
        import multiprocessing, signal, time
        from dpl_launcher.runtime import reporting
        reporting.stalled([1], "barrier", 60)
        reporting.profile([], [])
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
        from dpl_launcher.runtime import reporting
        reporting.stop_requested()
        multiprocessing.set_start_method("fork")
        started = multiprocessing.Event()
        worker = multiprocessing.Process(target=lambda: (started.set(), time.sleep(600)))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
        print(worker.exitcode, reporting.supervised(), reporting.stop_requested())
    """
    assert local.run(local.write("worker.py", script)).out == "-15 True False\n"
