"""A GPU machine made of stand-ins for NVIDIA's binaries, for processes started with `.env`.

They decode for real, on the CPU, and keep the signatures, checks and failure modes of
TensorRT-LLM 1.2.1. They show that jackstay speaks that interface, not that it has run on a GPU.
"""

import json
import os
import shlex
import sys
from pathlib import Path

HERE = Path(__file__).parent
PROGRAMS = {"trtllm-build": "trtllm_build.py", "nvidia-smi": "nvidia_smi.py", "mpirun": "mpirun.py"}


class StandIns:
    """`version=None` leaves TensorRT-LLM out. From 1.3 on it has no engines."""

    def __init__(self, folder, version="1.2.1", num_gpus=2, gpu_name="NVIDIA H100 80GB HBM3"):
        self.folder = Path(folder)
        has_engines = version is not None and version < "1.3"
        self.bin = self.folder / "bin"
        self.bin.mkdir(parents=True)
        for name, source in PROGRAMS.items():
            if name != "trtllm-build" or has_engines:
                command = shlex.join([sys.executable, str(HERE / "programs" / source)])
                (self.bin / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
                (self.bin / name).chmod(0o755)

        site = self.folder / "site"
        site.mkdir()
        (site / "standin_machine.py").symlink_to(HERE / "site" / "standin_machine.py")
        if version:
            (site / "tensorrt_llm").symlink_to(HERE / "site" / "tensorrt_llm")
            _register(site, "tensorrt_llm", version)
        if has_engines:
            _register(site, "tensorrt", "10.14.1.48")
        machine = {"version": version, "num_gpus": num_gpus, "gpu_name": gpu_name}
        (self.folder / "machine.json").write_text(json.dumps(machine))

        self.env = {
            "STANDIN_DIR": str(self.folder),
            "PATH": _prepend(self.bin, "PATH"),
            "PYTHONPATH": _prepend(site, "PYTHONPATH"),
        }
        if has_engines:
            self.env["JACKSTAY_BACKEND_DIR"] = str(HERE / "backends")

    def events(self, kind):
        """What the stand-ins were asked to do, oldest first."""
        log = self.folder / "events.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] == kind]

    def set_fault(self, fault):
        """Make the GPU "hang", fail every step with "error", work "slow"ly, or recover (None)."""
        (self.folder / "fault").write_text(fault or "")


def _register(site, name, version):
    record = site / f"{name}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def _prepend(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
