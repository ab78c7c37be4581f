"""What the state machine and the storm both ask of rates, order and debouncing. Pure."""

from itertools import pairwise


def too_fast(starts, most, period):
    """Each start is known to lie between two times. Only a certain breach counts."""
    starts = sorted(starts)
    for place, (earliest, _) in enumerate(starts):
        within = sum(latest < earliest + period for _, latest in starts[place:])
        if within > most:
            yield f"{within} starts in {period:g} s, from {earliest:.3f}"


def out_of_order(places):
    """`places` says for each event, as they happened, where its call stood among the calls."""
    for before, after in pairwise(places):
        if after < before:
            yield f"call {after} came after call {before}"
