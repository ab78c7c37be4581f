"""The validator's answer."""

from dataclasses import dataclass, field

# How the line begins that says whether passing means that the todo was done as asked.
TIED, UNTIED = "What ties the work to the todo:", "Nothing ties the work to the todo:"


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """`reasons`, `checked` and `not_checked` hold sentences; the other lists hold names."""

    passed: bool
    reasons: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    witnesses: list[str] = field(default_factory=list)
    already_failing: list[str] = field(default_factory=list)
    edited_tests: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        ties = ties_of(self)
        sections = {
            "Why it failed": self.reasons,
            "Checked": self.checked,
            "Not checked": self.not_checked,
        }
        text = list(ties)
        for heading, lines in sections.items():
            if bullets := [f"- {line}" for line in lines if line not in ties]:
                text += [f"{heading}:", *bullets]
        return "\n".join(text)


def ties_of(verdict: Verdict) -> list[str]:
    """The line that is shown before all others, if the verdict has it."""
    firsts = (*verdict.checked[:1], *verdict.not_checked[:1])
    return [line for line in firsts if line.startswith((TIED, UNTIED))]


@dataclass
class Notes:
    """A verdict in the making. It passes only if something was checked and nothing objected."""

    reasons: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    witnesses: list[str] = field(default_factory=list)
    already_failing: list[str] = field(default_factory=list)
    edited_tests: list[str] = field(default_factory=list)

    def verdict(self) -> Verdict:
        if not self.reasons and not self.checked:
            self.reasons.append("Nothing was checked.")
        return Verdict(passed=not self.reasons, **vars(self))
