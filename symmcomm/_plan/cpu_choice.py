"""What the CPU engine chooses for each range of sizes, and the file that keeps the choice."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from .. import _C
from .._base.environment import log
from ..kernels import layout
from .algorithms import ONE_SHOT, TWO_SHOT
from .defaults import ANY_SIZE, KIB, Hardware, Row, Table, default_table
from .tuned import parse_document, save_document, table_path

FORMAT = "symmcomm-cpu-choice"
VERSION = 1
_NOISE_LASTS_S = 3600  # a machine that was too noisy is measured again after this long


class Tuning(NamedTuple):
    """How a call moves its bytes: see `sc_tuning` in kernels/cpu/engine.h. No setting changes a result."""

    path: str  # the vector code
    copy: str  # "vectors" for the path's own loop, or "memcpy"
    streams: int
    slot_bytes: int  # each rank's share of a chunk

    def __str__(self) -> str:
        copy = "memcpy" if self.copy == "memcpy" else "its own copies"
        streams = "1 stream" if self.streams == 1 else f"{self.streams} streams"
        return f"{self.path}, {copy}, {streams}, chunks of {self.slot_bytes // KIB} KiB for each rank"


# The values of each setting. The portable path is never the fastest where there is another.
SETTINGS: dict[str, tuple[Any, ...]] = {
    "path": _C.vector_paths()[:-1] or _C.vector_paths(),
    "copy": ("vectors", "memcpy"),
    "streams": (1, 2, 4),
    "slot_bytes": (layout.CPU_SLOT_BYTES // 2, layout.CPU_SLOT_BYTES),
}
# AVX-512 takes 1.6 times as long as AVX2 on some CPUs, and gains far less than that on the others.
SAFE = Tuning(SETTINGS["path"][-1], "vectors", 4, layout.CPU_SLOT_BYTES)

# The largest message of each band, and the size that is timed for it.
PROBES = {4 * KIB: 2 * KIB, 8 * KIB: 8 * KIB, 32 * KIB: 16 * KIB, 128 * KIB: 64 * KIB, ANY_SIZE: 512 * KIB}
# Only a two-shot uses heap tensors where they lie, and above this size that outweighs the rest.
LARGEST_ONE_SHOT = 32 * KIB
ALGORITHM_NAMES = ONE_SHOT.name, TWO_SHOT.name


class Band(NamedTuple):
    """The choice for the messages that are too large for the band before."""

    up_to: int  # bytes
    algorithm: str
    tuning: Tuning


class Choice(NamedTuple):
    bands: tuple[Band, ...]
    is_measured: bool  # or else the machine was too noisy to tell, and these are the defaults

    def tuning_for(self, size: int) -> Tuning:
        return next(band.tuning for band in self.bands if size <= band.up_to)

    def rows(self) -> Table:
        return tuple(Row(band.up_to, band.algorithm, "cpu") for band in self.bands)

    def as_json(self) -> dict[str, Any]:
        bands = [
            {"up_to": None if up_to == ANY_SIZE else up_to, "algorithm": algorithm, **tuning._asdict()}
            for up_to, algorithm, tuning in self.bands
        ]
        return {"measured": self.is_measured, "bands": bands}


def default_choice(hardware: Hardware) -> Choice:
    table = default_table(hardware)
    named = {up_to: next(row.algorithm for row in table if up_to <= row.up_to) for up_to in PROBES}
    *smaller, largest = (Band(up_to, algorithm, SAFE) for up_to, algorithm in named.items())
    if hardware.world == 2:  # their steps are cheap, and only the middle chunks of a message share one loop
        largest = largest._replace(tuning=SAFE._replace(slot_bytes=min(SETTINGS["slot_bytes"])))
    return Choice((*smaller, largest), False)


def _parse_band(entry: Any) -> Band:
    allowed = {"algorithm": ALGORITHM_NAMES, **SETTINGS}
    if not isinstance(entry, dict) or entry.keys() != {"up_to", *allowed}:
        raise ValueError(f"a band must hold up_to, {', '.join(allowed)}, and nothing else")
    for name, values in allowed.items():
        if type(entry[name]) is not type(values[0]) or entry[name] not in values:
            raise ValueError(f"'{name}' is {entry[name]!r}, not one of {', '.join(map(str, values))}")
    if type(up_to := ANY_SIZE if entry["up_to"] is None else entry["up_to"]) is not int:
        raise ValueError(f"'up_to' is {up_to!r}, not a whole number or null")
    return Band(up_to, entry["algorithm"], Tuning(**{name: entry[name] for name in SETTINGS}))


def parse_choice(document: dict[str, Any]) -> Choice:
    """Reads what `Choice.as_json` gives. Raises `ValueError`, naming the cause, for anything else."""
    if not isinstance(entries := document.get("bands"), list) or not entries:
        raise ValueError("it has no 'bands'")
    bands = tuple(map(_parse_band, entries))
    if bands[-1].up_to != ANY_SIZE:
        raise ValueError("the last band's 'up_to' is not null")
    return Choice(bands, document.get("measured") is True)


def choice_path(hardware: Hardware) -> Path:
    return table_path(hardware).with_suffix(".choice.json")


def load_choice(hardware: Hardware) -> Choice | None:
    """Returns the stored choice, or None if it has to be measured."""
    path = choice_path(hardware)
    try:
        choice = parse_choice(parse_document(path.read_bytes(), FORMAT, VERSION, hardware))
        return choice if choice.is_measured or time.time() - path.stat().st_mtime < _NOISE_LASTS_S else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        log.warning("ignoring the CPU engine's stored choice %s: %s. Using the defaults", path, error)
        return default_choice(hardware)  # a measurement would overwrite an edit, or a later release's file


def save_choice(hardware: Hardware, choice: Choice) -> None:
    try:
        save_document(choice_path(hardware), FORMAT, VERSION, hardware, choice.as_json())
    except OSError as error:
        log.info("the CPU engine's choice is not kept, so each set-up measures it again: %s", error)
