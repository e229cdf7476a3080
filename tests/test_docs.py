"""The manual's examples work, and its command reference is current."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?P<skip><!-- not run: .+ -->\n+)?"
    r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)
DEFAULT_ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):(8000|8001|8002|9000)\b")
# Variables and the current folder pass from one block to the next.
SHELL = """set -euo pipefail -a
source "$DOCS_STATE"
{code}
{{ export -p; printf 'cd %q\\n' "$PWD"; }} > "$DOCS_STATE"
"""


def runnable_blocks(page):
    return [
        (found["language"], re.sub(f"(?m)^{found['indent']}", "", found["code"]))
        for found in BLOCK.finditer(page.read_text())
        if found["language"] in ("bash", "python") and not found["skip"]
    ]


@pytest.mark.parametrize("page", [*filter(runnable_blocks, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, server, tmp_path, monkeypatch):
    ports = dict(zip(["8000", "8001", "8002", "9000"], server.ports, strict=True))
    for folder in ("benchmarks", "build_engine", "client", "scripts"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / ".state").touch()
    (tmp_path / ".curlrc").write_text("fail-with-body\n")
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "JACKSTAY_URL": server.grpc_url,
        "DOCS_STATE": tmp_path / ".state",
        "CURL_HOME": tmp_path,
        "TMPDIR": tmp_path,  # hides the running servers from `jackstay stop`
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setitem(sys.modules, "docs_page", module := ModuleType("docs_page"))

    for language, code in runnable_blocks(page):
        code = DEFAULT_ADDRESS.sub(lambda found: f"127.0.0.1:{ports[found[1]]}", code)
        print(code)
        if language == "python":
            exec(compile(code, page.name, "exec"), vars(module))
        else:
            subprocess.run(["bash", "-c", SHELL.format(code=code)], check=True, input="", text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", re.sub(r"`[^`\n]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_cli_reference_is_current():
    script = ROOT / "scripts" / "write_cli_reference.py"
    current = subprocess.check_output([sys.executable, script], text=True)
    assert (ROOT / "docs" / "cli.md").read_text() == current, "Run `make docs`."
