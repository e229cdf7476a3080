"""`jackstay generate`, and the flags with which commands reach a server."""

import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict, get_origin, get_type_hints

from cyclopts import Parameter

import jackstay
from jackstay.cli.guide import GuideFlags
from jackstay.client import AsyncClient, Client, Options, Reply
from jackstay.errors import RequestError
from jackstay.types import SamplingParams

if TYPE_CHECKING:
    _Flags = Options
else:
    # cyclopts reads neither the help of a parent class nor a dict with numbers for keys.
    _hints = {k: str if get_origin(v) is dict else v for k, v in get_type_hints(Options).items()}
    _Flags = TypedDict("_Flags", _hints, total=False)
    _Flags.__doc__ = Options.__doc__.rstrip() + SamplingParams.__doc__.partition("Attributes:")[2]

OptionFlags = Annotated[
    _Flags | None,
    Parameter(
        name="*",
        group="Generation",
        negative="",
        json_dict=False,
        json_list=False,
        allow_leading_hyphen=True,
    ),
]


@Parameter(name="*", group="Server")
@dataclass
class ServerFlags:
    url: str | None = None
    """grpc://HOST:8001, http://HOST:8000, or an OpenAI-compatible URL that ends in /v1; grpcs and
    https use TLS. Default: JACKSTAY_URL, or grpc://localhost:8001. The API key comes from
    JACKSTAY_API_KEY or JACKSTAY_API_KEY_FILE."""
    model: str | None = None
    """Needed only where a /v1 server lists several."""
    ca_file: Path | None = None
    """Certificates to trust. Default: SSL_CERT_FILE, or the public authorities."""
    local: Annotated[str | None, Parameter(metavar="MODEL")] = None
    """Run this model in the command's own process, in place of a server."""

    def open(self) -> Client:
        return Client.around(self.open_async())

    def open_async(self) -> AsyncClient:
        if self.local is None:
            return AsyncClient(self.url, model=self.model, ca_file=self.ca_file)
        if self.url or self.model or self.ca_file:
            raise RequestError(
                "--local needs no server, so it takes no --url, --model or --ca-file"
            )
        return jackstay.AsyncLLM(self.local)


def generate(
    prompt: str | None = None,
    /,
    *,
    stream: Annotated[bool, Parameter(negative="")] = False,
    verbose: Annotated[bool, Parameter(alias="-v", negative="")] = False,
    guide: GuideFlags | None = None,
    options: OptionFlags = None,
    server: ServerFlags | None = None,
) -> None:
    """Print a model's answer to one prompt.

    Example: `jackstay generate "What is the capital of Japan?" --choice Oslo --choice Tokyo`

    Args:
        prompt: What to ask. Default: standard input.
        stream: Print text as it comes. It satisfies the guide only if the exit status is 0.
        verbose: Print the reasoning and the token counts to standard error.
    """
    wanted = (guide or GuideFlags()).to_guide()
    text = _read_stdin() if prompt is None or prompt == "-" else prompt
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may not hold the reply.
        sys.stdout.reconfigure(encoding="utf-8")
    with (server or ServerFlags()).open() as client:
        if stream:
            with client.stream(text, wanted, **options or {}) as pieces:
                for piece in pieces:
                    print(piece, end="", flush=True)
            reply = pieces.reply
            print()
        else:
            reply = client.reply(text, wanted, **options or {})
            print(reply.text)
    if reply.finish_reason == "length":
        print("note: the reply was cut at its token limit", file=sys.stderr)
    if reply.confidence is not None:
        for name, value in {
            "confidence": reply.confidence,
            **(reply.field_confidence or {}),
        }.items():
            print(f"{name}: {value:.3g}", file=sys.stderr)
    if verbose:
        _print_details(reply)


def _read_stdin() -> str:
    try:
        prompt = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError("standard input is not UTF-8 text") from None
    if not prompt.strip():
        raise RequestError("give a prompt, as an argument or on standard input")
    return prompt.removesuffix("\n").removesuffix("\r")


def _print_details(reply: Reply[object]) -> None:
    if reply.reasoning:
        print(f"reasoning: {reply.reasoning}", file=sys.stderr)
    print(
        f"tokens: {reply.num_input_tokens} in ({reply.num_cached_tokens} cached), "
        f"{reply.num_output_tokens} out ({reply.num_forced_tokens} forced); "
        f"attempts: {reply.num_attempts}",
        file=sys.stderr,
    )
