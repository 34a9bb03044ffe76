"""Every constant that Python, Triton, CUDA and C share.

C and CUDA receive each upper-case integer here as the macro `SC_<NAME>`. The build runs this file
on its own, so it imports nothing.
"""

# --- Call signature: one 64-bit word that tells peers what this rank was asked to do. ---

TAG_BITS = 12  # the low bits of the call number; the engine adds them
COLLECTIVE_SHIFT = 12
ALGORITHM_SHIFT = 15
OP_SHIFT = 18
DTYPE_SHIFT = 22
COUNT_SHIFT = 28

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE_RMSNORM, ALL_REDUCE_COALESCED = range(5)
# HANDSHAKE exchanges signatures and nothing else: it precedes a fallback call.
HANDSHAKE, ONE_SHOT, TWO_SHOT, PUSH_ONE_SHOT, PUSH_TWO_SHOT = range(5)
SUM, AVG, MAX, MIN = range(4)
FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT32, INT64 = range(6)

MAX_CPU_RANKS = 64
MAX_GPU_RANKS = 8

# --- Control block: host memory that every rank and GPU maps. Byte offsets of 64-bit words. ---

CONTROL_ABORT = 0  # non-zero tells every wait to give up; only host threads write it
CONTROL_VERDICT = 8  # 1 + the rank whose verdict won
CONTROL_RECORDS = 128  # one record per rank, written by that rank alone
RECORD_BYTES = 4096

RECORD_CALL = 0  # the last call entered, counted from 1
RECORD_SIGNATURE = 8  # that call's signature
RECORD_DONE = 16  # the last call completed; a GPU rank sets it only when it leaves
RECORD_SEQUENCE = 24  # a GPU rank's sequence word, as the poison kernel found it
RECORD_LEFT = 128  # non-zero once the rank has closed in good order
RECORD_DEVICE_ERROR = 136  # the driver's error code
RECORD_FAULTS = 192  # word [fault] is 1 once a call of this rank gave up for that reason
RECORD_MISSING = 256  # word [peer] is 1 if it was waiting for that peer at the time
RECORD_VERDICT = 1024  # this rank's proposed verdict, up to the end of the record

FAULT_TIMEOUT = 1
FAULT_MISMATCH = 2
FAULT_STOPPED = 3  # saw the abort word
FAULT_OVERLAP = 4  # another call of this rank was still running
FAULT_INTERRUPTED = 5  # a signal handler raised
FAULT_POISONED = 6  # the communicator had already failed or closed; never recorded
MISSING_SHIFT = 8  # a Triton lane keeps the peers it missed above its fault, in one word

# --- GPU state: two words of device memory that only this rank's kernels touch. ---

STATE_SEQUENCE = 0
STATE_FILLER = 8  # the address and call tag of the last result that was filled with NaN
STATE_BYTES = 16

# The sequence word, from bit 0: blocks running (8 bits), poisoned (1), arrivals (7), calls entered (48).
SEQUENCE_RUNNING = 0xFF
SEQUENCE_POISONED = 0x100
SEQUENCE_ARRIVAL_SHIFT = 9
SEQUENCE_CALL_SHIFT = 16
SEQUENCE_BUSY = (1 << SEQUENCE_CALL_SHIFT) - 1 - SEQUENCE_POISONED  # all zero between calls
MAX_BLOCKS = 1 << (SEQUENCE_CALL_SHIFT - SEQUENCE_ARRIVAL_SHIFT)

# --- GPU workspace: one per rank, mapped by all. A header, then five regions of equal size. ---

SIGNATURES = 0  # [parity][sender]
ENTRY_FLAGS = 1024  # [block][sender]
EXIT_FLAGS = ENTRY_FLAGS + MAX_BLOCKS * MAX_GPU_RANKS * 8
HEADER_BYTES = 32768

BUFFER_REGION = 0  # the barrier kernels' staging buffer
SCATTER_REGION = 1  # + parity: the inbox for inputs
GATHER_REGION = 3  # + parity: the inbox for reduced shards
REGIONS = 5

VECTOR_BYTES = 16
SHARD_ALIGNMENT = 128  # shards start on a cache line
MARKER = 0xFFFFFFFF  # an inbox word that has not arrived yet
ESCAPED_MARKER = 0x7FFF7FFF  # sent in its place; both are NaN in fp32, fp16 and bf16

POLLS_PER_CHECK = 64  # a spin looks at the clock once in this many polls
PATIENCE_NS = 1_000_000  # and at the abort word, which is across PCIe, once in this long
SIBLING_WAIT_NS = 500_000_000  # how long a failed block waits for the rest of its grid

# --- GPU kernel arguments: 64-bit words, in this order. ---

ARGUMENTS = (
    "source",
    "target",
    "bytes",  # of one rank's piece of this launch
    "stride",  # bytes between pieces (all_gather, reduce_scatter) or rows (RMSNorm)
    "result",  # the whole call's output, which a failure fills with NaN
    "result_bytes",
    "continues",  # 1 in every launch of a chunked call but the first
    "signature",
    "op",
    "rank",
    "workspaces",  # rank 0's; the others follow at a fixed distance
    "workspace_bytes",
    "region_bytes",
    "state",
    "control",
    "timeout_ns",
)
ARGUMENT_COUNT = len(ARGUMENTS)
NORM_ARGUMENTS = ("residual", "weight", "new_residual", "eps")  # follow ARGUMENTS; eps as fp32 bits
MAX_SEGMENTS = 64  # tensors in one batch launch; (address, bytes, end) triples follow ARGUMENTS


def macros() -> dict[str, int]:
    """The constants as C sees them, with `SC_ARG_<NAME>` for each argument's position."""
    constants = {name: value for name, value in globals().items() if name.isupper()}
    constants |= {f"ARG_{name.upper()}": index for index, name in enumerate(ARGUMENTS)}
    return {f"SC_{name}": value for name, value in constants.items() if isinstance(value, int)}
