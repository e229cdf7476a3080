"""The clients, the command line and the scripts against real Triton and a real model."""

import asyncio
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Literal

import httpx
import pytest
from pydantic import BaseModel, Field

from jackstay import errors
from jackstay.client import AsyncClient, Client
from jackstay.guides import Guide
from jackstay.triton_wire import InferChannel

CLIENT_DIR = Path(__file__).parents[2] / "client"
YEAR = "What is the year after 2024? Answer:"
EXAMPLES = {
    "sentiment": r"((positive|negative): .+\n){3}",
    "record": r'\{"make":".*","year":\d{4},"body":"(hatchback|estate|van)"\}\n',
    "email_regex": r"[a-z]+\.[a-z]+@[a-z]+\.(com|org)\n",
    "sql_grammar": r"SELECT [a-z, ]+ FROM customers( WHERE .+)?;\n",
    "reason_then_answer": r"reasoning: (?s:.+)\nanswer: \d+\.?\n",
    "judge": r"([1-5]/5 for .+\n){2}",
    "fork": r"(.+: (Yes|No) \([1-9]\d+ of \d+ tokens cached\)\n){4}",
}


class City(BaseModel):
    name: str = Field(max_length=12)
    is_capital: bool


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


@pytest.fixture
def nvidia_script(server, monkeypatch, capsys):
    def run(*flags):
        address = server.grpc_url.removeprefix("grpc://")
        monkeypatch.setattr(sys, "argv", ["client", "-u", address, "-p", YEAR, *flags])
        runpy.run_path(str(CLIENT_DIR / "end_to_end_grpc_client.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_typed_values(client):
    assert client.is_ready()
    assert isinstance(client.generate("Describe Paris as JSON.", City), City)
    assert client.generate("Is ice cold?", Literal["yes", "no"], reply_prefix="I say ") in (
        "yes",
        "no",
    )
    assert client.generate("Say it.", Guide.choice(["é\u2028\n 🙂"])) == "é\u2028\n 🙂"


def test_a_stream_adds_up_to_the_whole_reply(client):
    options = {"raw": True, "max_tokens": 6, "stop": ["never", "there"], "seed": 2**63, "top_k": 1}
    whole = client.reply("One, two, three,", **options)
    stream = client.stream("One, two, three,", **options)
    assert "".join(stream) == whole.text == stream.reply.value == " four, five, six,"
    assert (stream.reply.finish_reason, stream.reply.num_output_tokens) == ("length", 6)
    assert stream.reply.num_input_tokens == whole.num_input_tokens == 6


@pytest.mark.parametrize(
    ("guide", "options", "kind", "cause"),
    [
        (Guide.regex(r"\d{40}"), {"max_tokens": 2}, errors.TruncatedError, "max_tokens"),
        (Guide("ebnf_grammar", "root ::= missing"), {}, errors.GuideError, "missing"),
        (None, {"max_tokens": 10**6}, errors.RequestError, "max_tokens"),
    ],
)
def test_errors_are_the_same_on_every_transport(client, guide, options, kind, cause):
    for ask in (client.generate, lambda *args, **options: list(client.stream(*args, **options))):
        with pytest.raises(kind, match=cause) as caught:
            ask("Count.", guide, **options)
        assert caught.type is kind


@pytest.mark.parametrize("streams", [False, True])
def test_leaving_frees_the_servers_slot(server, url, streams):
    async def wait_for_depth(depth):
        pattern = rf"(?m)^jackstay_queue_depth\S* {depth}$"
        async with asyncio.timeout(30):
            while not re.search(pattern, httpx.get(server.metrics_url, trust_env=False).text):
                await asyncio.sleep(0.05)

    async def leave():
        async with AsyncClient(url) as client:
            endless = {"min_tokens": 8000, "max_tokens": 8000}
            if streams:
                async with client.stream("Go on.", **endless) as stream:
                    await anext(stream)
                    await wait_for_depth(1)
            else:
                asking = asyncio.create_task(client.generate("Go on.", **endless))
                await wait_for_depth(1)
                asking.cancel()
            await wait_for_depth(0)

    asyncio.run(leave())


def test_generate_prints_the_answer_alone(cli, url):
    status, out, err = cli("generate", YEAR, "--raw", "--regex", r" \d{4}", "--url", url, "-v")
    assert (status, bool(re.fullmatch(r" \d{4}\n", out))) == (0, True)
    assert err.startswith("tokens: ")


def test_generate_reads_a_pipe(server):
    command = [Path(sys.executable).with_name("jackstay"), "generate", "--url", server.http_url]
    command += ["--stream", "--raw", "--stop", "six", "--stop", ","]
    done = subprocess.run(command, input="One, two, three,\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, " four\n", "")


def test_generate_fails_without_a_traceback(cli, server):
    flags = ["--regex", r"\d{40}", "--max-tokens", 2, "--url", server.grpc_url]
    status, out, err = cli("generate", "Count.", *flags)
    assert (status, out) == (1, "")
    assert re.fullmatch(r"error: .*max_tokens.*", err)


def test_batch_labels_a_spreadsheet(cli, url, tmp_path):
    (tmp_path / "in.csv").write_text("Id;Review Text\r\n1;Great!\r\n2;Awful.\r\n")
    flags = ["--choice", "good", "--choice", "bad", "--url", url, "-o", tmp_path / "out.jsonl"]
    prompt = "Good or bad? {{ review_text }}"
    assert cli("batch", tmp_path / "in.csv", "--prompt", prompt, *flags).status == 0
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [result["input"]["Id"] for result in results] == ["1", "2"]
    assert {result["output"] for result in results} <= {"good", "bad"}


@pytest.mark.parametrize("name", sorted(path.stem for path in CLIENT_DIR.glob("examples/*.py")))
def test_example(server, monkeypatch, capsys, name):
    monkeypatch.setenv("JACKSTAY_URL", server.grpc_url)
    runpy.run_path(str(CLIENT_DIR / "examples" / f"{name}.py"), run_name="__main__")
    assert re.fullmatch(EXAMPLES[name], capsys.readouterr().out)


def test_nvidias_script_is_greedy_and_echoes_only_when_told(nvidia_script):
    plain = nvidia_script("-o", "4", "--request-id", "7")
    assert plain == nvidia_script("-o", "4", "-S", "-v", "--exclude-input-in-output", "-b", "1")
    echoed = nvidia_script("-o", "4", "--include-input-in-output")
    assert echoed == plain.replace("0: ", f"0: {YEAR}")


def test_nvidias_script_takes_several_prompts_and_sequences(nvidia_script):
    guide = ["--guided-decoding-guide-type", "regex", "--guided-decoding-guide", "ok"]
    flags = [*guide, "-p", '["a", "b"]', "--model-name", "tensorrt_llm_bls", "--check-outputs"]
    many = ["-n", "2", "--temperature", "1", "--batch-inputs"]
    out = nvidia_script(*flags, *many, "--expected-outputs", '["ok", "ok"]')
    assert sorted(out.splitlines()) == ["0 [0]: ok", "0 [1]: ok", "1 [0]: ok", "1 [1]: ok"]
    with pytest.raises(SystemExit, match="expected"):
        nvidia_script(*flags, "--expected-outputs", '["ok", "no"]')


@pytest.mark.parametrize("mode", [[], ["--streaming"]])
def test_nvidias_script_sends_a_batch_as_the_rows_of_one_call(nvidia_script, monkeypatch, mode):
    prompts = json.dumps(["Monday, Tuesday,", "One, two, three,"])
    flags = ["-p", prompts, "-o", "1", "--stop-words", "never", "seen", *mode]
    sent, infer = [], InferChannel.infer
    monkeypatch.setattr(InferChannel, "infer", lambda *call: sent.append(call[1]) or infer(*call))
    assert nvidia_script(*flags, "--batch-inputs") == "0:  Wednesday\n1:  four\n"
    (message,) = sent
    assert {tensor.shape[0] for tensor in message.inputs} == {2}


def test_nvidias_script_takes_a_bias_and_beams_with_their_log_probs(nvidia_script):
    bias = ["--embedding-bias-words", "x", "y", "--embedding-bias-weights", "90", "-5"]
    assert nvidia_script("-o", "3", *bias) == "0: xxx\n"
    out = nvidia_script("-p", "One, two, three,", "-o", "2", "-b", "2", "--return-log-probs")
    texts = re.findall(r"(?m)^0 \[[01]\]: (.*)", out)
    best, second = map(float, re.findall("cum_log_probs: (.*)", out))
    assert texts[0] == " four," != texts[1]
    assert second < best < 0


@pytest.mark.parametrize("flags", [["--lora-path", "x"], ["--return-context-logits"]])
def test_nvidias_script_refuses_a_flag_by_name(nvidia_script, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        nvidia_script(*flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]
