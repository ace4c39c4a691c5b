"""The latest release, from git history, to run beside the working tree."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.redis_server import need

RELEASE = "71ed27b"
ROOT = Path(__file__).parents[2]


def check_out_release(folder):
    """Writes the release's files into a folder. Without its commit, the test is skipped."""
    archive = subprocess.run([need("git"), "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no git history that holds the release, {RELEASE}")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def code_from(tree):
    """The variables with which Python imports banditd from this tree, not the installed one."""
    return {"PYTHONPATH": os.pathsep.join(str(tree / part) for part in ("client", "service"))}
