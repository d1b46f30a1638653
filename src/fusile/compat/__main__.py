"""Runs a program with Fusile in place of ONNX Runtime, in its own process and in all that it spawns.

python -m fusile.compat SCRIPT.py [ARGUMENT...]
python -m fusile.compat -m MODULE [ARGUMENT...]
python -m fusile.compat COMMAND [ARGUMENT...]
"""

import os
import sys

from fusile.compat.installed import SHADOW


def main(command: list[str]) -> None:
    if command[:1] in ([], ["-h"], ["--help"]):
        print(__doc__, end="")
        sys.exit(0 if command else 2)
    if command[0].startswith("-") or command[0].endswith(".py"):
        command = [sys.executable, *command]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SHADOW), os.environ.get("PYTHONPATH")]))
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]!r}: {error.strerror}.")


if __name__ == "__main__":
    main(sys.argv[1:])
