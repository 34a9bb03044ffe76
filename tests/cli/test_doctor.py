"""`symmcomm doctor` names the cause of each fault."""

import json

import pytest

from symmcomm import _C
from symmcomm._engines.cpu import cpu_name
from symmcomm._plan.cpu_choice import SAFE
from symmcomm._plan.defaults import Hardware
from symmcomm._plan.tuned import table_path

ON_TWO_GPUS = "doctor --json --device cuda --backend gloo -g 2"
# The fault: the severity, where it is, and words of its cause.
FAULTS = {
    "fail cuInit 803": ("error", "the driver", "driver does not start"),
    "rank=1 no_peer_access": ("error", "GPUs 0 and 1", "no peer access"),
    "rank=1 fail cuMemImportFromShareableHandle": ("error", "GPUs 0 and 1", "cannot share memory"),
    "rank=1 fail cuMemCreate 2": ("error", "GPU 1", "out of memory"),
    "rank=0 fail cuModuleLoad 209": ("error", "GPU 0", "cannot be compiled or loaded"),
    "device=1 stale_peer_reads": ("error", "GPUs 0 and 1", "stale"),
    "device=1 device_error": ("error", "GPU 1", "device error"),
    "device=0 skip_launches": ("error", "GPU 0", "do not run"),
    "device=1 capability 75": ("warning", "GPU 1", "too old"),
    "device=1 slow 0.03": ("warning", "GPU 1", "slow to respond"),
}
# These spend their time waiting for a deadline, so they all run at once.
SILENT_FAULTS = {
    "device=1 drop_peer_writes": ("error", "GPUs 0 and 1", "do not arrive"),
    "device=1 stall": ("error", "GPU 1", "does not finish"),
    "device=1 stall 10": ("error", "the transfers", "does not finish"),
}


@pytest.fixture(scope="module")
def waiting(start):
    return {
        fault: start(ON_TWO_GPUS, "cuda", variables={"VIRTUAL_NODE_FAULTS": fault}) for fault in SILENT_FAULTS
    }


@pytest.mark.gpu
@pytest.mark.virtual_node
@pytest.mark.parametrize("fault", FAULTS | SILENT_FAULTS)
def test_it_names_the_cause(start, waiting, fault):
    severity, where, cause = (FAULTS | SILENT_FAULTS)[fault]
    command = waiting.get(fault) or start(ON_TWO_GPUS, "cuda", variables={"VIRTUAL_NODE_FAULTS": fault})
    report = json.loads(command.wait(int(severity == "error")).out)
    (problem,) = report["problems"]
    assert (problem["severity"], problem["where"], report["ok"]) == (severity, where, severity != "error")
    assert cause in problem["cause"] and problem["remedy"]


@pytest.mark.gpu
@pytest.mark.virtual_node
def test_one_broken_pair_among_three_gpus(start):
    variables = {"CUDA_VISIBLE_DEVICES": "0,1,2", "VIRTUAL_NODE_FAULTS": "device=2 no_peer_access 1"}
    text = " ".join(start("doctor", "cuda", variables=variables).wait(1).out.split())
    assert "0 - nvlink nvlink 1 nvlink - nvlink 2 nvlink none -" in text
    assert "2 of 3 pairs" in text and "ERROR: GPUs 1 and 2: there is no peer access" in text
    assert "on rank 2: no peer access to rank 1's GPU" in text


@pytest.mark.gpu
def test_healthy_gpus(start):
    report = json.loads(start(ON_TWO_GPUS, "cuda").wait().out)
    assert (report["engine"], report["self_test"]) == ("cuda", "passed")
    assert report["pairs"] == [{"ranks": [0, 1], "error": None}]
    assert report["multicast"]["on"] == all(gpu["multicast"] for gpu in report["gpus"][:2])
    assert [report["algorithms"][end]["algorithm"] for end in (0, -1)] == ["push_one_shot", "fallback"]


def test_having_no_gpu_is_not_broken(start):
    text = " ".join(start("doctor").wait().out.split())
    assert "the CPU engine serves" in text and "passed on 2 ranks" in text and "larger two_shot/cpu" in text
    assert f"({_C.vector_paths()[0]})" in text and "Multicast off: only GPUs have it" in text
    assert "CPU engine measured between the ranks" in text
    assert f"larger {SAFE.path}, its own copies, 4 streams, chunks of 32 KiB for each rank" in text


def test_having_no_gpu_is_broken_if_one_was_asked_for(start):
    assert "sees no GPU" in start("doctor --device cuda").wait(1).out


def test_every_pair_is_tried_when_ranks_are_no_power_of_two(start):
    report = json.loads(start("doctor --json -g 5").wait().out)
    assert [pair["ranks"] for pair in report["pairs"]] == [[a, b] for a in range(5) for b in range(a + 1, 5)]


def test_it_warns_when_the_kernels_are_turned_off(start):
    assert "Unset SYMMCOMM_DISABLE" in start("doctor", variables={"SYMMCOMM_DISABLE": "1"}).wait().out


def test_it_warns_of_a_damaged_table(start, tmp_path, monkeypatch):
    monkeypatch.setenv("SYMMCOMM_CACHE_DIR", str(tmp_path))
    path = table_path(Hardware(cpu_name(), 0, "shared-memory", 2))
    path.parent.mkdir()
    path.write_text("{")
    report = json.loads(start("doctor --json", variables={"SYMMCOMM_CACHE_DIR": str(tmp_path)}).wait().out)
    assert report["table"] is None
    assert any("not valid JSON" in problem["detail"] for problem in report["problems"])
