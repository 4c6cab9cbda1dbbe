"""What `improve` and `evaluate` return."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from jaxoffpac.logs.data.summary import minor_assumptions, premises
from jaxoffpac.logs.inference.changes import Change
from jaxoffpac.logs.inference.conditions import listing
from jaxoffpac.logs.inference.intervals import NEGLIGIBLE, Interval
from jaxoffpac.logs.inference.sensitivity import UNTESTED, Sensitivity
from jaxoffpac.logs.inference.subgroups import Group
from jaxoffpac.logs.policies.policy import Policy
from jaxoffpac.logs.report import sections
from jaxoffpac.logs.report.blocks import Section
from jaxoffpac.logs.report.page import Opening, report_folder

Setting = str | float | tuple[int, ...] | dict[str, float]

# To be established in four logs of five, a gain must be so many of its interval's half widths.
POWERED_WIDTHS, MOST_GROWTH = 1.43, 100
IN_SAMPLE = (
    "The policy was learned from rows of this log. It has fitted their noise too, so its figures "
    "here may be too high."
)
FRESH = (
    "go by the report that improve gave, or run this on rows that the training did not see: a "
    "later log, or a part that you keep back from improve."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A policy's expected return against the log's, and whether to believe it."""

    value: Interval | None
    """The policy's expected return; `None` if no data were held out."""
    logged: Interval
    gain: Interval | None
    warnings: list[str]
    """The reasons not to trust the estimate."""
    diagnostics: dict[str, Any]
    changes: list[Change]
    """Where the policy departs most from the log."""
    log: dict[str, Any]
    """How the log was read."""
    settings: dict[str, Setting]
    policy: Policy | None = None
    """The policy that `improve` learned."""
    caveats: tuple[str, ...] = ()
    """Warnings that hold for the method as such, and so do not decide `trusted`."""
    policy_in_words: str = ""
    """What the policy does: a sentence, or several lines of rules."""
    sections: tuple[Section, ...] = ()
    """Further findings."""
    groups: list[Group] = dataclasses.field(default_factory=list)
    """Who gets what, and where the gain comes from. Each row is in one."""
    sensitivity: Sensitivity = UNTESTED
    """How strong a hidden cause would have to be to overturn the gain."""
    is_in_sample: bool = False
    """Whether the policy was learned from the log that values it."""

    @property
    def trusted(self) -> bool:
        return self.value is not None and not self.warnings

    @property
    def gain_established(self) -> bool:
        """Whether the estimate is trusted and the gain's whole interval is above 0."""
        return self.gain is not None and self.trusted and self.gain.low > self.rounding

    @property
    def verdict(self) -> str:
        if self.gain is None:
            return "The gain is not established: training used all the data, so none could test it."
        if self.is_in_sample:
            return "The gain is not established: the rows that taught a policy cannot test it."
        if not self.trusted:
            return "The gain is not established: this estimate is not to be trusted."
        if self.gain_established:
            return "The policy is better than what was logged: the gain's interval is above 0."
        if self.gain.high < -self.rounding:
            return "The policy is worse than what was logged: the gain's interval is below 0."
        return "The gain is not established: its interval includes 0."

    @property
    def next_step(self) -> str:
        if self.gain is None:
            return "Before you use the policy, evaluate it on a log that it has not seen."
        if self.is_in_sample:
            return f"To judge the policy, {FRESH}"
        if not self.trusted:
            return "Do not act on these figures. Mend what the warnings name, and run this again."
        if self.gain_established:
            return self.sensitivity.advice("the policy")
        estimate, low, _ = self.gain
        if estimate <= self.rounding:
            return "Keep to what was logged: the policy shows no gain over it."
        growth = (POWERED_WIDTHS * (estimate - low) / estimate) ** 2
        if growth > MOST_GROWTH:
            return "Keep to what was logged: any gain is too small for a log like this to show."
        return (
            f"Keep to what was logged for now. If the gain is as estimated, a log about "
            f"{growth:.0f} times as large would probably establish it."
        )

    @property
    def scale(self) -> float:
        """The size of the returns."""
        return max(abs(self.log["reward"]["mean"]), *map(abs, self.logged))

    @property
    def rounding(self) -> float:
        """Up to this, a gain is none."""
        return NEGLIGIBLE * self.scale

    def in_sample(self) -> Self:
        """The same figures, for a policy that was learned from the rows that gave them."""
        return dataclasses.replace(self, is_in_sample=True, warnings=[IN_SAMPLE, *self.warnings])

    def in_user_sign(self) -> Self:
        """Returns as the user wrote them. Until this last step, higher is always better."""
        if not self.log["minimise"]:
            return self
        value, logged = (
            each and Interval(0 - each.estimate, 0 - each.high, 0 - each.low)
            for each in (self.value, self.logged)
        )
        found = dict(self.diagnostics)
        if estimators := found.get("estimators"):
            found["estimators"] = {name: -each for name, each in estimators.items()}
        return dataclasses.replace(self, value=value, logged=logged, diagnostics=found)

    @property
    def explanations(self) -> list[Section]:
        horizon = self.diagnostics.get("horizon")
        groups = sections.groups(self.groups, self.gain, horizon, self.trusted, self.scale)
        return [groups, sections.hidden_causes(self.sensitivity)]

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        return {
            **{name: interval and interval._asdict() for name, interval in self._intervals.items()},
            "verdict": self.verdict,
            "gain_established": self.gain_established,
            "trusted": self.trusted,
            "warnings": self.warnings,
            "caveats": [*self.caveats],
            "premises": dict(premises(self.log)),
            "next_step": self.next_step,
            "policy_in_words": self.policy_in_words,
            "groups": [g._asdict() | {"gain": g.gain and g.gain._asdict()} for g in self.groups],
            "sensitivity": self.sensitivity._asdict(),
            **{key: entry for each in self.sections for key, entry in each.entries.items()},
            "diagnostics": self.diagnostics,
            "changes": self.changes,
            "log": self.log,
            "settings": self.settings,
        }

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write `report.json`, `report.html` and any learned policy."""
        title = f"{'Learned' if self.policy else 'Evaluated'} policy"
        gain, reward = "", listing(self.log["columns"].get("reward") or ["return"])
        if self.gain:
            change = "Gain, as a fall" if self.log["minimise"] else "Gain"
            gain = f"{change} in {reward}: {self.gain.in_words(self.scale)}, with its 95% interval."
        opening = Opening(
            title,
            self.verdict,
            self.gain_established,
            gain,
            self.next_step,
            self.policy_in_words,
            self.warnings,
            premises(self.log),
        )
        parts = [
            sections.returns(self._intervals, self.caveats, self.scale),
            *self.sections,
            *self.explanations,
            *sections.changes(self.changes, self.groups),
            *sections.diagnostics(self._checks(), self.diagnostics.get("support")),
            sections.reading(self.log, self.settings),
        ]
        with report_folder(Path(folder), self.to_dict(), opening, parts, overwrite) as draft:
            if self.policy is not None:
                self.policy.save_beside_report(draft)

    def __repr__(self) -> str:
        width = max(len(estimate) for _, estimate, _ in self._rows())
        lines = [f"{name:7} {mean:>{width}}  95%: {span}" for name, mean, span in self._rows()]
        lines += ["", self.verdict, *(f"{title}: {text}" for title, text in premises(self.log))]
        lines += [f"Warning: {text}" for text in self.warnings]
        lines += [*(f"Caveat: {text}" for text in self.caveats), ""]
        lines += [f"Next: {self.next_step}", "", self.policy_in_words, ""]
        lines += sections.group_lines(self.groups, self.scale)
        if self.diagnostics.get("horizon") == 1:
            lines.append(f"Hidden causes: {self.sensitivity.in_words}")
        lines += [f"{each.title}: {each.summary}" for each in self.sections if each.summary]
        lines += [f"{title}: {text}" for title, text in self._checks()]
        lines += [f"Assumed: {text}" for text in minor_assumptions(self.log)]
        lines.append("Assumed: The named columns hold all that swayed both actions and outcomes.")
        return "\n".join(lines)

    @property
    def _intervals(self) -> dict[str, Interval | None]:
        return {"value": self.value, "logged": self.logged, "gain": self.gain}

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = []
        for name, found in self._intervals.items():
            if found:
                estimate, low, high = (found.rounded(number, self.scale) for number in found)
                rows.append((name.title(), estimate, f"{low} to {high}"))
        return rows

    def _checks(self) -> list[tuple[str, str]]:
        if (value := self.value) is None:
            return []
        found = self.diagnostics
        size = f"{found['effective_sample_size']:,.0f} of {found['rows']:,} rows"
        checks = [
            ("Uncovered share", f"{found['uncovered_share']:.1%} of the policy's decisions"),
            ("Effective sample size", size + " held out" * ("holdout" in self.settings)),
            ("Critics", found["critics"] + ", unconverged" * (not found["critics_converged"])),
        ]
        if kind := found.get("policy_class"):
            checks.insert(0, ("Policy", kind))
        if estimators := found["estimators"]:
            each = (
                f"{k.replace('_', ' ')} {value.rounded(v, self.scale)}"
                for k, v in estimators.items()
            )
            checks.append(("Estimators across folds", ", ".join(each)))
        return checks
