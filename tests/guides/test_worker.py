import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from jackstay.errors import GuideError, UnavailableError
from jackstay.guides import Compiler, Guide
from jackstay.guides.limits import SliceOverError, TimeSlice
from jackstay.guides.worker import Worker


def act(job, _loaded):
    if job == "crash":
        os.abort()
    if job == "grow":
        return bytearray(2**31)
    if job == "get killed":
        os.kill(os.getpid(), signal.SIGKILL)
    while job == "spin":
        pass
    return job


def run(worker, job, *slice_s):
    return worker.run(partial(act, job), *slice_s)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


@pytest.fixture(scope="module")
def worker():
    yield (worker := Worker(dict, limit_s=0.7))
    worker.close()


@pytest.mark.parametrize("job", ["crash", "grow", "spin"])
def test_an_unruly_job_fails_alone(worker, job):
    with ThreadPoolExecutor() as threads:
        unruly = threads.submit(run, worker, job)
        assert run(worker, "during") == "during"
        with pytest.raises(GuideError, match="too complex"):
            unruly.result()
    assert run(worker, "after") == "after"


def test_neither_a_slice_nor_a_kill_is_the_guides_fault(worker):
    with pytest.raises(SliceOverError):
        run(worker, "spin", 0.02)
    with pytest.raises(UnavailableError, match="killed"):
        run(worker, "get killed")


def test_a_job_is_killed_when_nobody_waits_for_it():
    def run_in(time_slice):
        with time_slice:
            worker.run(sleep_for_ever)

    before = set(psutil.Process().children())
    worker, time_slice = Worker(dict), TimeSlice(100)
    worker.start()
    (process,) = set(psutil.Process().children()) - before
    with ThreadPoolExecutor() as threads:
        job = threads.submit(run_in, time_slice)
        wait_until(lambda: len(process.children(recursive=True)) == 2)
        time_slice.is_over = True
        assert isinstance(job.exception(), SliceOverError)
    wait_until(lambda: not process.children())
    worker.close()
    assert set(psutil.Process().children()) <= before


def sleep_for_ever(_loaded):
    signal.pause()


def test_a_worker_killed_from_outside_leaves_no_refusal(padded_tokenizer, monkeypatch):
    def exchange_and_get_killed(worker, message):
        worker.start()
        os.killpg(worker._process.pid, signal.SIGKILL)
        worker._process.wait()
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_connect", lambda: worker._control)
            return exchange(worker, message)

    guide, exchange = Guide.lark('start: "good"'), Worker._exchange
    with Compiler(padded_tokenizer) as compiler:
        monkeypatch.setattr(Worker, "_exchange", exchange_and_get_killed)
        with pytest.raises(UnavailableError):
            compiler.compile(guide)
        monkeypatch.undo()
        assert compiler.compile(guide).allows("good")


def test_an_idle_worker_gives_its_memory_back():
    worker = Worker(dict, max_idle_s=0.01)
    first = set(psutil.Process().children())
    assert run(worker, "first") == "first"
    wait_until(lambda: not set(psutil.Process().children()) - first)
    assert run(worker, "second") == "second"
    worker.close()


def test_a_script_needs_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from jackstay.guides.worker import Worker\n"
        "print('begun')\n"
        "print(Worker(str, 'four').run(len))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "begun\n4\n"
