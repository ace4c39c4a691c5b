"""Running JavaScript."""

import shutil
import subprocess

from tests.support.redis_server import need
from tests.support.release import ROOT


def installed_copy(package, folder):
    """Of a folder of the repository that has a package.json, with the proto file in its place."""
    need("node")
    leftovers = shutil.ignore_patterns("node_modules", "gen", "dist")
    for part in ("proto", package):
        shutil.copytree(ROOT / part, folder / part, ignore=leftovers)
    install = ["install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline"]
    subprocess.run([need("npm"), *install], cwd=folder / package, check=True)
    return folder / package
