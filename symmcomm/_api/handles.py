"""The names by which graphs and layers refer to a communicator or a group, since they cannot hold one.

A handle carries the rank and the size that it was made for. What it names may have been made again since.
"""

import functools
from typing import NamedTuple

DEFAULT_GROUP, NAMED_GROUP, COMMUNICATOR = "default group", "group ", "communicator "
_PLACE = ", as "


class Handle(NamedTuple):
    name: str
    place: str  # empty in a layer that was pickled before handles had one


def describe_place(rank: int, world: int, members: list[int] | None = None) -> str:
    return f"rank {rank} of {world}" + (f" in {members}" if members else "")


def make(name: str, place: str) -> str:
    return name + _PLACE + place


@functools.lru_cache(1024)
def parse(handle: str) -> Handle:
    name, _, place = handle.partition(_PLACE)
    return Handle(name, place)
