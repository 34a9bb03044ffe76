"""Runs test functions on the node, each in a fresh fork of one process that has imported torch."""

import base64
import faulthandler
import importlib
import os
import pickle
import sys
import traceback

HANG_SECONDS = 60


def _run(module: str, function: str, arguments: dict[str, object]) -> int:
    faulthandler.enable()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        getattr(importlib.import_module(f"tests.node.{module}"), function)(**arguments)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main() -> None:
    importlib.import_module("tests.node.gpu").torch.set_num_threads(1)
    for line in sys.stdin:
        log, *request = pickle.loads(base64.b64decode(line))
        if not (child := os.fork()):
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os._exit(_run(*request))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
