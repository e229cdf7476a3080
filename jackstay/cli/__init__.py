"""The `jackstay` command. Each subcommand lives in its own module and is imported when it runs."""

import os
import signal
import sys

from cyclopts import App, CycloptsError
from pydantic import ValidationError
from rich.text import Text

from jackstay.errors import JackstayError
from jackstay.extras import explain_missing_module


def describe_usage_error(error: CycloptsError) -> Text:
    if not isinstance(error.__cause__, ValidationError):
        return Text(f"error: {error}")
    fault = error.__cause__.errors()[0]
    flags = [f"--{name.replace('_', '-')}: " for name in fault["loc"] if isinstance(name, str)]
    return Text(f"error: {''.join(flags[-1:])}{fault['msg']}")


app = App(
    name="jackstay",
    help="Guided decoding on NVIDIA Triton, in one command.",
    error_formatter=describe_usage_error,
)
app.command("jackstay.cli.serve:serve")
app.command("jackstay.cli.serve:stop")
app.command("jackstay.cli.generate:generate")
app.command("jackstay.cli.batch:batch")
app.command("jackstay.cli.guide:app", name="guide")
app.command("jackstay.cli.build:build")
app.command("jackstay.cli.repo:repo")
app.command("jackstay.cli.export:export")
app.command("jackstay.cli.doctor:doctor")
app.command("jackstay.cli.verify:verify")
app.command("jackstay.cli.bench:bench")


def main() -> None:
    try:
        app()
    except JackstayError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {explain_missing_module(error)}")
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
