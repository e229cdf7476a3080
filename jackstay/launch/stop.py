"""Stopping servers from another process."""

import time
from contextlib import suppress
from typing import Any

import psutil

from jackstay.errors import SetupError
from jackstay.launch.workspace import running_workspaces

_EXIT_MARGIN_S = 15


def stop_servers(http_port: int | None = None, every: bool = False) -> list[str]:
    """Drain and stop the chosen servers of this user, and return their descriptions."""
    servers = {
        workspace: record
        for workspace in running_workspaces()
        if (record := workspace.read()) and http_port in (None, record.get("http_port"))
    }
    descriptions = [_describe(record) for record in servers.values()]
    if len(servers) > 1 and not every:
        listing = "".join(f"\n  {description}" for description in descriptions)
        raise SetupError(f"Several servers are running. Pass --http-port or --all.{listing}")
    supervisors = {}
    for workspace, record in servers.items():
        with suppress(psutil.NoSuchProcess):
            supervisors[workspace] = psutil.Process(record["pid"])
            supervisors[workspace].terminate()
    for workspace, supervisor in supervisors.items():
        deadline = time.monotonic() + servers[workspace].get("drain_timeout_s", 0) + _EXIT_MARGIN_S
        while workspace.is_in_use() and time.monotonic() < deadline:
            time.sleep(0.05)
        if workspace.is_in_use():
            with suppress(psutil.NoSuchProcess):
                supervisor.kill()
            workspace.clear()
    return descriptions


def _describe(record: dict[str, Any]) -> str:
    if "http_port" not in record:
        return f"a server that is still building (process {record['pid']})"
    return f"{record['model']} on HTTP port {record['http_port']} (process {record['pid']})"
