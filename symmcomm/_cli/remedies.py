"""From what went wrong to its likely cause and what to do about it."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    severity: str  # "error": something is broken. "warning": it works, but could be faster.
    where: str
    cause: str
    detail: str  # the message that the cause was read from
    remedy: str


_PCIE = "On PCIe, turn ACS off and put the IOMMU in pass-through mode. Until then, set SYMMCOMM_DISABLE=1."
_RESET = (
    "Look for Xid errors in `dmesg`, and for other users of the GPU in `nvidia-smi`; reset it if it is idle."
)

# The first pattern that matches a message names its cause.
_KNOWN = (
    ("SYMMCOMM_DISABLE", "warning", "the kernels are turned off", "Unset SYMMCOMM_DISABLE."),
    ("need sm_", "warning", "the GPU is too old for the kernels", "None: every call goes to NCCL."),
    (
        "OUT_OF_MEMORY|out of memory",
        "error",
        "the GPU is out of memory",
        "Free some, or pass a smaller workspace_bytes.",
    ),
    (
        "ILLEGAL_|illegal |LAUNCH_FAILED|launch failure|ECC|HARDWARE_STACK|MISALIGNED",
        "error",
        "the GPU reported a device error",
        _RESET,
    ),
    ("did not finish", "error", "work on the device does not finish", _RESET),
    (
        "did not write its output",
        "error",
        "kernels are launched but do not run",
        "Reinstall the NVIDIA driver.",
    ),
    (
        "no peer access.*cuMemSetAccess",
        "error",
        "there is no peer access",
        "Check `nvidia-smi topo -p2p r`. Give a container all the GPUs. Most GeForce cards lack it.",
    ),
    ("heard nothing from|timed out", "error", "writes to the peer's memory do not arrive", _PCIE),
    ("gave wrong sums", "error", "reads of the peer's memory are stale or corrupt", _PCIE),
    (
        "No module named|NVRTC|nvrtc|Triton|NO_BINARY|PTX|INVALID_IMAGE|cuModule",
        "error",
        "the kernels cannot be compiled or loaded",
        "Install cuda-python, triton, and a CUDA build of torch that is no newer than the driver.",
    ),
    (
        "cuInit|DRIVER_MISMATCH|SYSTEM_NOT_READY",
        "error",
        "the CUDA driver does not start",
        "Check `nvidia-smi`. After an upgrade, reboot; with NVSwitch, start the fabric manager.",
    ),
    (
        "cuMem(Create|Address|Map|Export|Import|SetAccess|GetAllocation|Host)",
        "error",
        "the driver cannot share memory between ranks",
        "Update the NVIDIA driver. WSL and some virtual GPUs cannot share memory by file descriptor.",
    ),
    (
        "CUDA.error|CUDA_ERROR",
        "error",
        "a CUDA call failed",
        "Check `nvidia-smi`, and update the NVIDIA driver.",
    ),
    (
        "socket|memfd|Too many open files",
        "error",
        "the ranks cannot connect or share memory",
        "Allow Unix sockets and memfd_create in the sandbox, and raise `ulimit -n`.",
    ),
)


def diagnose(where: str, message: str) -> Problem:
    for pattern, severity, cause, remedy in _KNOWN:
        if re.search(pattern, message):
            return Problem(severity, where, cause, message, remedy)
    return Problem("error", where, "the check failed", message, "Run it again with SYMMCOMM_LOG=debug.")
