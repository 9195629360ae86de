import shlex

import pytest

from funnel_bo.cli import run


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Run a command line in an empty folder; returns its status, output and error output."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (run(shlex.split(line)), *capfd.readouterr())
