"""The compiler and linker of the `ziglang` wheel, which builds for any system on any other."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from fusile.errors import FusileError, printable


def run_zig(*arguments: str, folder: Path | None = None) -> str:
    if not importlib.util.find_spec("ziglang"):
        raise FusileError("Exporting needs a linker. Install it with: pip install 'fusile[export]'")
    command = [sys.executable, "-m", "ziglang", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise ZigFailure(printable(" ".join(done.stderr.split())))
    return done.stdout


class ZigFailure(FusileError):
    pass


def features_of(cpu: str, target: str) -> set[str]:
    """In zig's spelling, which has an underscore for each hyphen and dot."""
    description = run_zig("build-obj", "--show-builtin", "-target", target, f"-mcpu={cpu}")
    return set(re.findall(r"\.(\w+),", description.partition(".featureSet(")[2].partition("})")[0]))
