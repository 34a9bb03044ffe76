"""Wording that several layers' messages share."""

from collections.abc import Iterable


def name_ranks(ranks: Iterable[int]) -> str:
    listed = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' if len(listed) > 1 else ''} {', '.join(listed)}"
