"""Open MPI's `mpirun`, for commands of the form `-n 1 A ... : -n 1 B ...` on one node."""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time

import standin_machine as machine

KILL_DELAY_S = 2


def parse(words):
    options = list(itertools.takewhile(lambda word: word not in ("-n", "-np"), words))
    parser = argparse.ArgumentParser("mpirun", allow_abbrev=False)
    parser.add_argument("--allow-run-as-root", action="store_true")
    parser.add_argument("--oversubscribe", action="store_true")
    parser.add_argument("--host")
    parser.add_argument("--mca", nargs=2, action="append")
    if not parser.parse_args(options).allow_run_as_root and os.geteuid() == 0:
        sys.exit("mpirun has detected an attempt to run as root.")
    commands = []
    for is_colon, group in itertools.groupby(words[len(options) :], ":".__eq__):
        if not is_colon:
            flag, count, *command = group
            if flag not in ("-n", "-np") or not command:
                sys.exit("mpirun: No executable was specified on the command line.")
            commands += [command] * int(count)
    return commands


def run(commands, job_dir):
    """Like the real one, end the whole job on a signal or on the first rank that fails."""
    signals = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    world = {"OMPI_COMM_WORLD_SIZE": str(len(commands)), "PMIX_SERVER_TMPDIR": job_dir}
    ranks = [
        subprocess.Popen(
            command, env=os.environ | world | {"OMPI_COMM_WORLD_RANK": str(rank)}, process_group=0
        )
        for rank, command in enumerate(commands)
    ]
    while not signals and not any(codes := [rank.poll() for rank in ranks]) and None in codes:
        time.sleep(0.05)
    for number in (signal.SIGTERM, signal.SIGKILL):
        running = [rank for rank in ranks if rank.poll() is None]
        for rank in running:
            os.killpg(rank.pid, number)
        deadline = time.monotonic() + KILL_DELAY_S
        while any(rank.poll() is None for rank in running) and time.monotonic() < deadline:
            time.sleep(0.05)
    return int(bool(signals) or any(rank.wait() for rank in ranks))


commands = parse(sys.argv[1:])
settings = {name: value for name, value in os.environ.items() if name.startswith("OMPI_MCA_")}
machine.record("mpirun", ranks=commands, settings=settings)
with tempfile.TemporaryDirectory() as job_dir:
    sys.exit(run(commands, job_dir))
