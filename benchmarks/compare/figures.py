"""Collects samples, and prints them as medians with their ranges."""

import statistics
import sys
from collections import defaultdict


class Figures:
    def __init__(self):
        self.samples = defaultdict(lambda: defaultdict(list))
        self._targets = {}

    def add(self, measure, who, value, target=""):
        self._targets[measure, who] = target
        self.samples[measure][who].append(value)
        print(f"  {measure}, {who}: {_number(value)}", file=sys.stderr, flush=True)

    def add_ratios(self, measure, who, other, target=""):
        """One for each round, in which the two were measured seconds apart."""
        by_who = self.samples.get(measure, {})
        if who in by_who and other in by_who:
            pairs = zip(by_who[who], by_who[other], strict=True)
            ratio, of = f"{measure}: ratio", f"{who} / {other}"
            self.samples[ratio][of] = [a / b for a, b in pairs]
            self._targets[ratio, of] = target

    def median(self, measure, who):
        return statistics.median(self.samples[measure][who])

    def table(self):
        lines = ["| Measure | Of | Median | Range | Target |", "|---|---|---|---|---|"]
        for measure, by_who in self.samples.items():
            for who, samples in by_who.items():
                spread = f"{_number(min(samples))} to {_number(max(samples))}" * (len(samples) > 1)
                median, target = _number(self.median(measure, who)), self._targets[measure, who]
                lines.append(f"| {measure} | {who} | {median} | {spread} | {target} |")
        return "\n".join(lines)


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
