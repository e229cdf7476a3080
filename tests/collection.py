"""Fails a run of the whole suite if pytest passed over a file that holds tests.

pytest does that in silence to a folder named `build` or `dist`, and to a file without `test_`.
"""

import re

import pytest


@pytest.hookimpl(tryfirst=True)  # before -k and -m take tests out
def pytest_collection_modifyitems(session, config, items):
    if config.args_source != config.ArgsSource.TESTPATHS or session.testsfailed:
        return
    with_tests = {
        path
        for path in (config.rootpath / "tests").rglob("*.py")
        if re.search(rb"^(async def test|def test|class Test)", path.read_bytes(), re.MULTILINE)
    }
    if missed := with_tests - {item.path for item in items}:
        raise pytest.UsageError(f"Not collected: {', '.join(sorted(map(str, missed)))}")
