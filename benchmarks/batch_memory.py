"""Peak memory and CPU time of `jackstay batch` as its input grows, against the tests' fake server.

python benchmarks/batch_memory.py --rows 10000 100000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
JACKSTAY = str(Path(sys.executable).with_name("jackstay"))


def measure(num_rows: int, url: str, folder: Path) -> None:
    source, output = folder / f"{num_rows}.jsonl", folder / f"{num_rows}.out.jsonl"
    with source.open("w") as file:
        for number in range(num_rows):
            print(json.dumps({"id": number, "text": f"{number} " + "word " * 60}), file=file)
    command = [JACKSTAY, "batch", str(source), "--prompt", "{{ text }}"]
    command += ["--output", str(output), "--url", url]
    for run in ("first", "again"):
        _, status, usage = os.wait4(os.posix_spawn(JACKSTAY, command, os.environ), 0)
        if status:
            raise SystemExit("the batch failed")
        cpu_s = usage.ru_utime + usage.ru_stime
        print(f"{num_rows:>9,} rows, {run}: {usage.ru_maxrss / 1024:6.1f} MiB, {cpu_s:6.1f} s CPU")
    with output.open() as file:
        in_place = sum(json.loads(line)["input"]["id"] == i for i, line in enumerate(file))
    if in_place != num_rows:
        raise SystemExit(f"only {in_place:,} rows are in their place")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    flags = parser.parse_args()
    command = [sys.executable, "-m", "tests.client.fakes"]
    with (
        subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            assert server.stdout is not None
            url = server.stdout.readline().strip()
            for num_rows in flags.rows:
                measure(num_rows, url, Path(folder))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
