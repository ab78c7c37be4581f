"""A series as the bars of one SVG path, which the page holds itself."""

from collections.abc import Sequence

HEIGHT = 100
_GAP = 0.2
_LEAST = 4  # so that one failure beside a thousand is still seen


def bars(values: Sequence[float | None]) -> str:
    """Each bar has a width of 1, and the highest reaches `HEIGHT`."""
    top = max(filter(None, values), default=1.0)
    return "".join(
        f"M{place} {HEIGHT}v-{max(HEIGHT * value / top, _LEAST):.0f}h{1 - _GAP}V{HEIGHT}z"
        for place, value in enumerate(values)
        if value
    )
