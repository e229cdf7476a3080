"""A whole run: every workload at every concurrency, with the servers taking turns."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Self

from jackstay.bench.results import Answers, Cell, Measurement, Results, Summary
from jackstay.bench.schedule import Schedule
from jackstay.bench.timing import Turn, take_turn
from jackstay.bench.workload import Row
from jackstay.client.transports import RemoteTransport, open_transport
from jackstay.errors import SetupError

_SETTLE_S = 0.1
"""Time for the threads of the server that ran last to stop spinning."""


@dataclass(frozen=True)
class Server:
    name: str
    transport: RemoteTransport
    is_peer: bool

    @classmethod
    def open(cls, spec: str, is_peer: bool, model: str | None = None) -> Self:
        """`spec` is a URL, or NAME=URL. The environment's API key is not shown to a peer."""
        name, url = spec.split("=", 1) if "=" in spec else (spec, spec)
        api_key = "" if is_peer else None
        transport = open_transport(url, api_key, model=model if url.endswith("/v1") else None)
        return cls(name or transport.endpoint.url, transport, is_peer)


@dataclass
class Bench:
    servers: Sequence[Server]
    stream: bool = True
    tag_prompts: bool = True
    cache_salt: str | None = None
    """For our servers. By default none is sent, as most clients send none."""
    on_progress: Callable[[str, int], None] = lambda step, num_requests: None

    async def run(self, schedules: Sequence[Schedule]) -> Results:
        _check_distinct("servers", [server.name for server in self.servers])
        _check_distinct("servers", [server.transport.endpoint.url for server in self.servers])
        _check_distinct("workloads", [schedule.workload.name for schedule in schedules])
        cells: list[Cell] = []
        answers: list[Answers] = []
        async with AsyncExitStack() as stack:
            for server in self.servers:
                await stack.enter_async_context(server.transport)
            for schedule in schedules:
                new_cells, new_answers = await self._run_workload(schedule)
                cells += new_cells
                answers += new_answers
        rivals = self._rivals()
        for cell in cells:
            cell.compare(rivals)
        summaries = [Summary.of(name, kind, cells) for kind in (True, False) for name in rivals]
        return Results(
            servers={server.name: server.transport.endpoint.url for server in self.servers},
            peers=[server.name for server in self.servers if server.is_peer],
            is_streamed=self.stream,
            is_tagged=self.tag_prompts,
            cells=cells,
            answers=answers,
            summaries=list(filter(None, summaries)),
        )

    async def _run_workload(self, schedule: Schedule) -> tuple[list[Cell], list[Answers]]:
        name, tags = schedule.workload.name, self._new_tags()
        warm_up = await self._round(f"{name}, warm-up", schedule.warm_up, max(schedule.turns), tags)
        for server, turn in warm_up.items():
            if all(outcome.error for outcome in turn.outcomes):
                raise SetupError(
                    f"{server} failed all of the warm-up of {name}: {turn.outcomes[0].error}"
                )
        cells, every_round = [], [warm_up]
        for concurrency, turns in schedule.turns.items():
            step = f"{name}, {concurrency} in flight"
            rounds = [
                await self._round(step, rows, concurrency, tags, first=number)
                for number, rows in enumerate(turns, start=len(every_round))
            ]
            every_round += rounds
            measured = {s.name: Measurement.of([r[s.name] for r in rounds]) for s in self.servers}
            is_guided = schedule.workload.is_guided
            cells.append(
                Cell(workload=name, is_guided=is_guided, concurrency=concurrency, servers=measured)
            )
        answers = [
            Answers.of(name, s.name, [o for r in every_round for o in r[s.name].outcomes])
            for s in self.servers
        ]
        return cells, answers

    async def _round(
        self, step: str, rows: list[Row], concurrency: int, tags: dict[str, str], first: int = 0
    ) -> dict[str, Turn]:
        """Give each server a turn at the same rows. `first` rotates who begins."""
        first %= len(self.servers)
        turns = {}
        for server in [*self.servers[first:], *self.servers[:first]]:
            await asyncio.sleep(_SETTLE_S)
            tag = tags[server.transport.endpoint.protocol]
            inputs = {
                "stream": self.stream,
                "cache_salt": None if server.is_peer else self.cache_salt,
            }
            turns[server.name] = await take_turn(server.transport, rows, concurrency, tag, inputs)
            self.on_progress(step, len(rows))
        return turns

    def _new_tags(self) -> dict[str, str]:
        """A number to put first in each prompt, so that no cache knows it from an earlier run.

        Servers that speak one protocol get the same prompts. The protocols differ in their tags,
        because they may be doors to one server.
        """
        protocols = {server.transport.endpoint.protocol for server in self.servers}
        if not self.tag_prompts:
            return dict.fromkeys(protocols, "")
        return {protocol: f"[{secrets.randbelow(10**6):06}]\n" for protocol in protocols}

    def _rivals(self) -> dict[str, list[str]]:
        """Each server of ours is set against the peers or, without any, against the others."""
        ours = [server.name for server in self.servers if not server.is_peer]
        peers = [server.name for server in self.servers if server.is_peer]
        return {name: peers or [other for other in ours if other != name] for name in ours}


def _check_distinct(what: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise SetupError(f"{name} is among the {what} twice")
