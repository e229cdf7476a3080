"""The `jackstay` command. Each subcommand lives in its own module and is imported when it runs."""

import os
import signal
import sys

from cyclopts import App

from jackstay.errors import JackstayError

app = App(name="jackstay", help="Guided decoding on NVIDIA Triton, in one command.")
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
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
