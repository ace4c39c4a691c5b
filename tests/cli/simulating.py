"""Running `banditd simulate` and `banditd plan` in this process."""

import json

from typer.testing import CliRunner

from banditd_service.cli.main import app


def invoke(flags, *more, command="simulate"):
    result = CliRunner().invoke(
        app, [command, *flags.split(), *map(str, more)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result


def run(flags, *more):
    return invoke(flags, *more).stdout


def document(flags, *more):
    return json.loads(run(f"{flags} --json", *more))


def policies(flags, *more):
    return {one["policy"]: one for one in document(flags, *more)["policies"]}


def plan(flags):
    return invoke(flags, command="plan").stdout


def planned(flags):
    return json.loads(plan(f"{flags} --json"))
