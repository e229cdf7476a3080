"""Stopping servers from another process."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from jackstay.errors import SetupError
from jackstay.launch.workspace import Workspace, sweep_workspaces

_EXIT_MARGIN_S = 15


def stop_servers(http_port: int | None = None, every: bool = False) -> list[str]:
    """Drain and stop the chosen servers of this user, and return their descriptions."""
    servers = {
        workspace: record
        for workspace in sweep_workspaces()
        if (record := workspace.read()) and http_port in (None, record.get("http_port"))
    }
    if len(servers) > 1 and not every:
        listing = "".join(f"\n  {_describe(record)}" for record in servers.values())
        raise SetupError(f"Several servers are running. Pass --http-port or --all.{listing}")
    for workspace in servers:
        _signal(workspace, psutil.Process.terminate)
    for workspace, record in servers.items():
        if not _ends_within(workspace, record.get("drain_timeout_s", 0) + _EXIT_MARGIN_S):
            _signal(workspace, psutil.Process.kill)
            if not _ends_within(workspace, _EXIT_MARGIN_S):
                raise SetupError(f"Could not stop {_describe(record)}. Is it in a container?")
    return list(map(_describe, servers.values()))


def _signal(workspace: Workspace, send: Callable[[psutil.Process], None]) -> None:
    if supervisor := workspace.find_supervisor():
        with suppress(psutil.NoSuchProcess):
            send(supervisor)


def _ends_within(workspace: Workspace, limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    while workspace.is_in_use() and time.monotonic() < deadline:
        time.sleep(0.05)
    return not workspace.is_in_use()


def _describe(record: dict[str, Any]) -> str:
    if "http_port" not in record:
        return f"a server that is still building (process {record['pid']})"
    return f"{record['model']} on HTTP port {record['http_port']} (process {record['pid']})"
