"""A short run of bench/soak.py."""

import subprocess
import sys

import pytest

from tests.ranks import PATIENCE_S, ROOT, environment


@pytest.mark.slow
def test_short_soak(kind):
    calls = "5000" if kind == "cpu" else "150"
    options = ["--device", kind, "--calls", calls, "--kills", "5", "--stalls", "0"]
    run = subprocess.run(
        [sys.executable, ROOT / "bench" / "soak.py", *options],
        env=environment(kind),
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_S,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"{calls} calls" in run.stdout and "5 kills" in run.stdout
