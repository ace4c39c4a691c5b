import json

import pytest
from typer.testing import CliRunner

from banditd_service.cli.main import app


@pytest.fixture
def run(server):
    """Runs a command in this process, against the shared service, and gives what it printed."""

    def run(*arguments):
        result = CliRunner().invoke(
            app,
            [*map(str, arguments), "--server", server.address],
            env={"COLUMNS": "160"},
            catch_exceptions=False,
        )
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run
