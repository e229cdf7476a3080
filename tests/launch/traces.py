"""What a server holds on the machine, and requests that keep it busy."""

import re
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from jackstay.client import Client
from jackstay.launch.plan import GATEWAY_MODULE
from jackstay.launch.sessions import is_alive

ENDLESS = 60000
"""More tokens than any test waits for."""


class Traces:
    """Taken while the server runs, so as to see later that all of it is gone."""

    def __init__(self, pid):
        self.supervisor = psutil.Process(pid)
        self.processes = [self.supervisor, *self.supervisor.children(recursive=True)]
        self.triton = self.find("--model-repository=")
        flags = dict(flag.split("=", 1) for flag in self.triton.cmdline() if "=" in flag)
        self.name = flags["--id"]
        self.folder = Path(flags["--backend-directory"]).parent

    def find(self, text):
        for process in self.processes:
            with suppress(psutil.Error):
                if text in " ".join(process.cmdline()):
                    return process
        raise LookupError(text)

    @property
    def runtime(self):
        return self.find("tensorrt_llm_bls/1/model.py")

    @property
    def gateway(self):
        return self.find(GATEWAY_MODULE)

    @property
    def shared_memory(self):
        return list(Path("/dev/shm").glob(f"{self.name}*"))

    def left(self):
        processes = [process for process in self.processes if is_alive(process)]
        return [*processes, *self.shared_memory, *[self.folder] * self.folder.exists()]


def eventually(condition):
    """The test's timeout is the limit."""
    while not (result := condition()):
        time.sleep(0.05)
    return result


def status_of(url):
    try:
        return httpx.get(url, timeout=60).status_code
    except httpx.TransportError:
        return None


def queue_depth(server):
    metrics = httpx.get(server.metrics_url, timeout=60).text
    return int(re.search(r"^jackstay_queue_depth\S* (\d+)", metrics, re.MULTILINE)[1])


@contextmanager
def occupying(server):
    """On a server with `--max-batch-size=1`, other requests wait until this block ends."""
    body = {"text_input": "Go", "stream": True, "min_tokens": ENDLESS, "max_tokens": ENDLESS}
    url = f"{server.http_url}/v2/models/tensorrt_llm_bls/generate_stream"
    with httpx.stream("POST", url, json=body, timeout=60):
        eventually(lambda: queue_depth(server) == 1)
        yield


def start_requests(server, urls, num_tokens, prompt="Go", **options):
    """One reply of `num_tokens` from each URL. Returns their futures once all are in flight."""

    def ask(url, future):
        try:
            with Client(url, max_retries=0) as client:
                future.set_result(
                    client.reply(prompt, min_tokens=num_tokens, max_tokens=num_tokens, **options)
                )
        except Exception as error:
            future.set_exception(error)

    depth = queue_depth(server) + len(urls)
    futures = {url: Future() for url in urls}
    for item in futures.items():
        threading.Thread(target=ask, args=item, daemon=True).start()
    eventually(lambda: queue_depth(server) == depth or any(f.done() for f in futures.values()))
    assert not [future.result() for future in futures.values() if future.done()]
    return list(futures.values())
