"""A script's folder comes first on its import path, so its name can hide a package that a library looks for."""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks"


def test_every_benchmark_imports_beside_the_package():
    names = ["archspan.jobs.train", *(path.stem for path in FOLDER.glob("*.py"))]
    command, env = [sys.executable, "-c", f"import {', '.join(names)}"], os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=FOLDER, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
