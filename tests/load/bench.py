"""`make bench`: the tables of docs/performance.md. Exits with 1 if a target is missed.

`speed`, `memory`, `strain` or `audit` runs only that part. After `speed`, further words keep only
the ratios whose descriptions have one of them.
"""

import sys
import tempfile
from pathlib import Path

from tests.load.audit import audit
from tests.load.memory import memory
from tests.load.speed import speed
from tests.load.strain import under_strain

PARTS = {"speed": speed, "memory": memory, "strain": under_strain, "audit": audit}


def main(scratch, part=None, *words):
    met = [PARTS[name](scratch, *words) for name in ([part] if part else PARTS)]
    print("\nEvery target is met." if all(met) else "\nA target is missed.")
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(Path(folder), *sys.argv[1:]))
