"""`jackstay bench` through its command line."""

import json
import math
import socket
from pathlib import Path

import pytest

from jackstay.bench.grading import is_right
from jackstay.bench.schedule import Schedule
from jackstay.bench.workload import Workload
from jackstay.cli import app
from jackstay.errors import ServerError, SetupError
from tests.openai_api.scripted import ScriptedModel, serve

SHIPPED = Path(__file__).parents[2] / "benchmarks" / "workloads"
CALL = {
    "type": "object",
    "properties": {"arguments": {"type": "object"}},
    "required": ["arguments"],
}


class Caller(ScriptedModel):
    """Passes on the number that it was sent, but where `mistakes` has another reply for it."""

    def __init__(self, mistakes, log):
        super().__init__()
        self.mistakes, self.log = mistakes, log

    def answer(self, request):
        number = int(json.loads(request.messages)[-1]["content"])
        self.log.append(self)
        return self.mistakes.get(number, json.dumps({"arguments": {"n": number}}))


def write_workload(path, num_rows, schema=CALL):
    rows = [
        {
            "messages": [
                {"role": "system", "content": "Call."},
                {"role": "user", "content": f"{n}"},
            ],
            "schema": schema,
            "max_tokens": 40,
            "accepted_arguments": schema and {"n": [n]},
        }
        for n in range(num_rows)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def bench(*args):
    app(["bench", *map(str, args)], result_action="return_value", exit_on_error=False)


def test_a_run_against_two_peers(tmp_path, capsys):
    log = []
    ours, fair = Caller({}, log), Caller({}, log)
    mistakes = {0: '{"arguments": {}}', 16: "{}", 17: "x" * 50, 18: [ServerError("it broke")]}
    sloppy = Caller(mistakes, log)
    calls = write_workload(tmp_path / "calls.jsonl", 20)
    free = write_workload(tmp_path / "free.jsonl", 9, schema=None)
    with serve(ours) as our_url, serve(fair) as fair_url, serve(sloppy) as sloppy_url:
        bench(
            *(calls, free, "--url", f"ours={our_url}", "--concurrency", 1, "--concurrency", 4),
            *("--peer", f"fair={fair_url}", "--peer", f"sloppy={sloppy_url}"),
            *("--json", tmp_path / "out.json", "--chart", tmp_path / "out.svg"),
        )

    prompts = [sorted(r.messages for r in model.requests) for model in (ours, fair, sloppy)]
    assert prompts[0] == prompts[1] == prompts[2]
    assert len(set(prompts[0])) == len(prompts[0]) == 29
    assert {request.temperature for request in ours.requests} == {0}
    assert log[:18] == [ours] * 4 + [fair] * 4 + [sloppy] * 4 + [
        fair,
        fair,
        sloppy,
        sloppy,
        ours,
        ours,
    ]

    results = json.loads((tmp_path / "out.json").read_text())
    cells = {(cell["workload"], cell["concurrency"]): cell["servers"] for cell in results["cells"]}
    assert [servers["ours"]["num_requests"] for servers in cells.values()] == [5, 11, 1, 4]
    measured = cells["calls", 4]["sloppy"]
    assert measured["valid_share"] == 8 / 11
    assert measured["valid_per_s"] == 8 / measured["elapsed_s"]
    assert len(measured["faults"]) == 3
    assert cells["calls", 1]["ours"]["tokens_per_reply"] == len('{"arguments": {"n": 4}}')
    assert [answers["num_right"] for answers in results["answers"]] == [20, 20, 16, 0, 0, 0]
    assert (measured["num_right"], measured["num_distinct"]) == (8, 8)
    for servers in cells.values():
        best = max(servers[peer]["valid_per_s"] for peer in ("fair", "sloppy"))
        assert servers["ours"]["ratio"] == servers["ours"]["valid_per_s"] / best
    ratios = [cells["calls", concurrency]["ours"]["ratio"] for concurrency in (1, 4)]
    guided, unguided = results["summaries"]
    assert guided["geometric_mean"] == pytest.approx(math.sqrt(ratios[0] * ratios[1]))
    assert (guided["lowest"], unguided["num_cells"]) == (min(ratios), 2)

    table = capsys.readouterr().out
    assert "8/11" in table
    assert "sloppy, calls at 4: 1 not valid: it broke" in table
    assert "sloppy, calls: 16 of 20 right (80.0%), 17 distinct of 17 replies\n" in table
    assert f"{cells['free', 4]['sloppy']['valid_per_s']:.2f}" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(("flags", "num_different"), [([], 6), (["--no-tag"], 3)])
def test_a_second_run_sends_new_prompts(tmp_path, flags, num_different):
    model = Caller({}, [])
    with serve(model) as url:
        for _ in range(2):
            bench(write_workload(tmp_path / "w.jsonl", 3), "--url", url, "--concurrency", 1, *flags)
    assert len({request.messages for request in model.requests}) == num_different


def test_three_doors_of_one_real_server_share_no_whole_prompt(server, tmp_path):
    urls = [f"--url={url}" for url in (server.grpc_url, server.http_url, server.openai_url)]
    output = tmp_path / "out.json"
    bench(SHIPPED / "calls.jsonl", *urls, "--limit=4", "--concurrency=2", "--json", output)
    (cell,) = json.loads(output.read_text())["cells"]
    assert len(cell["servers"]) == 3
    for measured in cell["servers"].values():
        assert measured["valid_share"] > 0
        assert measured["cached_share"] < 0.5
        assert measured["tokens_per_reply"] > 10


def test_a_server_that_is_down_stops_the_run(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"gone=http://127.0.0.1:{unused.getsockname()[1]}/v1"
        with pytest.raises(
            SetupError, match=r"gone failed all of the warm-up of intents: .*running"
        ):
            bench(SHIPPED / "intents.jsonl", "--url", url)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2: Invalid JSON"),
        ('{"messages": []}', "line 2: messages"),
        ('{"messages": [{"role": "user", "content": "a"}], "shema": {}}', "line 2: shema"),
        ('{"messages": [{"role": "user", "content": "a"}], "schema": {"type": 1}}', "line 2: "),
        ('{"messages": [{"role": "user", "content": "a"}]}\n' * 40, "has 1 different prompts"),
    ],
)
def test_a_bad_workload_is_refused_before_anything_is_sent(tmp_path, line, message):
    (tmp_path / "w.jsonl").write_text(f"\ufeff\r\n{line}\r\n", encoding="utf-8")
    with pytest.raises(SetupError, match=message):
        bench(tmp_path / "w.jsonl")


@pytest.mark.parametrize("flags", [("--json", "intents.jsonl"), ("--chart", "missing/chart.svg")])
def test_a_bad_output_is_refused_before_anything_is_sent(flags):
    with pytest.raises(SetupError, match=flags[0]):
        bench(SHIPPED / "intents.jsonl", *flags)


@pytest.mark.parametrize("concurrencies", [[1], [1, 16], [2, 3, 7], [39]])
def test_every_row_is_used_once(concurrencies):
    workload = Workload.read(SHIPPED / "free.jsonl")
    plan = Schedule.of(workload, concurrencies)
    timed = [row for turns in plan.turns.values() for turn in turns for row in turn]
    assert plan.warm_up + timed == workload.rows
    assert all(len(turn) >= size for size, turns in plan.turns.items() for turn in turns)


@pytest.mark.parametrize("name", ["intents", "slots", "calls", "judge"])
def test_the_shipped_answers_vary_and_fit_their_schemas(name):
    replies = []
    for row in Workload.read(SHIPPED / f"{name}.jsonl").rows:
        reply = ({"request": ""} if name == "judge" else {}) | row.gold
        if accepted := row.accepted_arguments:
            reply["arguments"] = {key: some[0] for key, some in accepted.items() if "" not in some}
        replies.append(json.dumps(reply))
        row.guide.check(replies[-1])
        assert is_right(replies[-1], row.gold, accepted)
    assert max(map(replies.count, replies)) <= len(replies) / 2


def test_every_cell_of_a_shipped_workload_has_a_dozen_rows_of_its_own():
    workloads = [Workload.read(path) for path in SHIPPED.glob("*.jsonl")]
    texts = [row.messages[-1].content for workload in workloads for row in workload.rows]
    assert len(set(texts)) == len(texts) == 400
    for workload in workloads:
        turns = Schedule.of(workload, [1, 16]).turns
        assert min(sum(map(len, cell)) for cell in turns.values()) >= 12


def test_equal_replies_are_flagged_and_a_salt_is_sent_only_when_asked(tmp_path, capsys):
    parrot = Caller(dict.fromkeys(range(9), '{"arguments": {}}'), [])
    with serve(parrot) as url:
        workload = write_workload(tmp_path / "w.jsonl", 10)
        for flags in ([], ["--cache-salt=s"]):
            bench(workload, "--url", url, "--concurrency", 1, *flags)
    assert [request.cache_salt for request in parrot.requests] == [None] * 10 + ["s"] * 10
    printed = capsys.readouterr().out
    assert "1 of 10 right (10.0%), 2 distinct of 10 replies, NEARLY ALL THE SAME" in printed
    assert "w at 1: only 8 requests" in printed


@pytest.mark.parametrize(
    ("reply", "gold", "expected"),
    [
        ('{"why": "x", "fits": false}', {"fits": False}, True),
        ('{"fits": 0}', {"fits": False}, False),
        ('{"city": "new York"}', {"city": "New York", "day": None}, True),
        ('{"city": "York", "day": "Monday"}', {"city": "York", "day": None}, False),
        ('[{"a": 1, "b": 2}]', [{"a": 1}], True),
        ('"red"', "red", True),
        ("Red\n", "red", True),
        ('"red"', {"colour": "red"}, False),
    ],
)
def test_gold(reply, gold, expected):
    assert is_right(reply, gold, None) == expected


@pytest.mark.parametrize(
    ("arguments", "accepted", "expected"),
    [
        ({"a": 5}, {"a": [5.0], "b": ["", "x"]}, True),
        ({"a": 5}, {"a": [5], "b": ["x"]}, False),
        ({"a": 5, "c": 1}, {"a": [5]}, False),
        ({"a": True}, {"a": [1]}, False),
        ({"a": "new york"}, {"a": ["NYC", "New York."]}, True),
        ({"a": [1, 2]}, {"a": [[2, 1]]}, False),
        ({"a": [1, 2]}, {"a": [[1], [1, 2]]}, True),
        ({"a": {"b": "x"}}, {"a": [{"b": ["y", "x"]}]}, True),
        ([], {}, False),
    ],
)
def test_right_calls(arguments, accepted, expected):
    assert is_right(json.dumps({"arguments": arguments}), None, accepted) == expected
