"""Runs one step in a process group of its own, so that no crash or hang reaches the next."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
_SHORTEST_S = 5  # importing torch takes about this long
_OUTPUT_CHARACTERS = 6000


@dataclass(frozen=True)
class Step:
    name: str
    arguments: list[str]  # Python's; "{result}" stands for the file that takes the step's JSON
    seconds: float
    obstacle: str = ""  # why it is skipped, if it is
    result_on_stdout: bool = False


def save(path: Path, result: object) -> None:
    """For steps, which save as they go. One that is killed in mid-write leaves its previous result."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(result))
    partial.replace(path)


def _execute(step: Step, result: Path, log: Path, seconds: float) -> int | None:
    """The exit status, or None if time ran out."""
    command = [sys.executable, *(word.replace("{result}", str(result)) for word in step.arguments)]
    with log.open("w") as errors, result.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output if step.result_on_stdout else errors,
            stderr=errors,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in the driver cannot be killed
            process.wait(2)


def run_step(step: Step, folder: Path, seconds_left: float) -> dict[str, Any]:
    if step.obstacle or seconds_left < _SHORTEST_S:
        return {"status": "skipped", "reason": step.obstacle or "no time was left", "seconds": 0}
    result, log = folder / f"{step.name}.json", folder / f"{step.name}.log"
    start, seconds = time.monotonic(), min(step.seconds, seconds_left)
    code = _execute(step, result, log, seconds)
    output = log.read_text(errors="replace")[-_OUTPUT_CHARACTERS:].splitlines()
    if code is None:
        # Being cut short by the end of the whole run says nothing against the step.
        status = "timed_out" if seconds == step.seconds or step.name == "tests" else "incomplete"
        reason = f"stopped after {seconds:.0f} s"
    elif code:
        last = f": {output[-1][:200]}" if output and code > 0 else ""
        status, reason = "failed", f"exit status {code}{last}"
    else:
        status, reason = "passed", ""
    outcome = {
        "status": status,
        "reason": reason,
        "seconds": round(time.monotonic() - start, 1),
        "output": output,
    }
    with contextlib.suppress(ValueError):
        outcome["result"] = json.loads(result.read_text())
    return outcome
