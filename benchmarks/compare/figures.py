"""Collects samples, and prints them as medians with their ranges."""

import statistics
import sys
from collections import defaultdict


class Figures:
    def __init__(self):
        self.samples = defaultdict(lambda: defaultdict(list))

    def add(self, measure, who, value):
        self.samples[measure][who].append(value)
        print(f"  {measure}, {who}: {_number(value)}", file=sys.stderr, flush=True)

    def median(self, measure, who):
        samples = self.samples.get(measure, {}).get(who)
        return statistics.median(samples) if samples else None

    def ratio(self, measure, who, other):
        top, bottom = self.median(measure, who), self.median(measure, other)
        return None if top is None or not bottom else top / bottom

    def table(self):
        lines = ["| Measure | Of | Median | Range |", "|---|---|---|---|"]
        for measure, by_who in self.samples.items():
            for who, samples in by_who.items():
                spread = f"{_number(min(samples))} to {_number(max(samples))}" * (len(samples) > 1)
                lines.append(
                    f"| {measure} | {who} | {_number(statistics.median(samples))} | {spread} |"
                )
        return "\n".join(lines)


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
