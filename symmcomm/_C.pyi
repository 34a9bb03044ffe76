"""The C extension: see _native/ and kernels/cpu/."""

def compare_and_swap(address: int, expected: int, desired: int, /) -> int:
    """Sequentially consistent, on a 64-bit word. Returns what the word held."""

def segment_bytes(world: int, workspace_bytes: int, /) -> int: ...
def use_tensor_types(tensor: type, parameter: type, exchange_api: object, /) -> bool: ...
def vector_path() -> str: ...

class Prepared:
    def run(self, source: int, target: int, stream: int = 0, /) -> int:
        """Returns 0, or the CPU engine's fault, or the CUDA driver's error."""

class CpuEngine:
    def __new__(cls, rank: int, segments: list[int], segment_bytes: int, control: int, /) -> CpuEngine: ...
    def prepare(
        self, signature: int, count: int, collective: int, algorithm: int, dtype: int, op: int, /
    ) -> Prepared: ...
    def set_timeout(self, timeout_ns: int, /) -> None: ...
    def close(self) -> None: ...

class Launcher:
    stream: int
    def __new__(cls, context: int, dependent_launch: bool, /) -> Launcher: ...
    def prepare(
        self, function: int, blocks: int, threads: int, shared_bytes: int, words: bytes, /
    ) -> Prepared:
        """The source, target and result words are offsets from the addresses given to `run`."""

class Shortcut:
    paused: bool
    def __new__(cls, cuda_index: int, abort_address: int, faults_address: int, /) -> Shortcut: ...
    def all_reduce(self, tensor: object, op: object, out: object, algorithm: object, /) -> int | None:
        """Returns what `Prepared.run` returned, or None if it did nothing."""

    def remember(
        self, tensor: object, op: object, algorithm: object, call: Prepared, code: int, /
    ) -> None: ...
    def counts(self) -> list[tuple[int, int]]:
        """Calls and bytes, by algorithm code."""

    def acquire(self, seconds: float, /) -> bool: ...
    def release(self) -> None: ...
