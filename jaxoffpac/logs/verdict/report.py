"""What `improve` and `evaluate` return."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from jaxoffpac import folders
from jaxoffpac.logs.policies.files import write_policy
from jaxoffpac.logs.policies.policy import Policy
from jaxoffpac.logs.verdict.changes import Change
from jaxoffpac.logs.verdict.intervals import Interval
from jaxoffpac.logs.verdict.page import page
from jaxoffpac.logs.verdict.sections import Section

Setting = str | float | tuple[int, ...]

# A gain this small beside the returns is the solver's rounding.
NEGLIGIBLE = 1e-9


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

    @property
    def trusted(self) -> bool:
        return self.value is not None and not self.warnings

    @property
    def gain_established(self) -> bool:
        """Whether the estimate is trusted and the gain's whole interval is above 0."""
        return self.gain is not None and self.trusted and self.gain.low > self._rounding

    @property
    def verdict(self) -> str:
        if self.gain is None:
            return "The gain is not established: training used all the data, so none could test it."
        if not self.trusted:
            return "The gain is not established: this estimate is not to be trusted."
        if self.gain_established:
            return "The policy is better than what was logged: the gain's interval is above 0."
        if self.gain.high < -self._rounding:
            return "The policy is worse than what was logged: the gain's interval is below 0."
        return "The gain is not established: its interval includes 0."

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        return {
            **{name: interval and interval._asdict() for name, interval in self._intervals.items()},
            "verdict": self.verdict,
            "gain_established": self.gain_established,
            "trusted": self.trusted,
            "warnings": self.warnings,
            "caveats": list(self.caveats),
            "policy_in_words": self.policy_in_words,
            **{key: entry for each in self.sections for key, entry in each.entries.items()},
            "diagnostics": self.diagnostics,
            "changes": self.changes,
            "log": self.log,
            "settings": self.settings,
        }

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write `report.json`, `report.html` and any learned policy."""
        content = self.to_dict()
        with folders.output_folder(
            Path(folder), "report", {"settings": self.settings}, overwrite
        ) as draft:
            text = json.dumps(content, indent=2, ensure_ascii=False)
            (draft / "report.json").write_text(text + "\n", encoding="utf-8")
            html = page(content, self._rows(), self._checks(), self.sections)
            (draft / "report.html").write_text(html, encoding="utf-8")
            if self.policy is not None:
                write_policy(self.policy, draft)

    def __repr__(self) -> str:
        width = max(len(estimate) for _, estimate, _ in self._rows())
        lines = [f"{name:7} {mean:>{width}}  95%: {span}" for name, mean, span in self._rows()]
        lines += ["", self.verdict, *(f"Warning: {text}" for text in self.warnings)]
        lines += [*(f"Caveat: {text}" for text in self.caveats), ""]
        lines += [self.policy_in_words, ""] * bool(self.policy_in_words)
        lines += [f"{each.title}: {each.summary}" for each in self.sections if each.summary]
        lines += [f"{title}: {text}" for title, text in self._checks()]
        lines += [f"Assumed: {text}" for text in self.log["assumptions"]]
        lines.append("Assumed: The named columns hold all that swayed both actions and outcomes.")
        if dropped := self.log["dropped_rows"]:
            lines.append(f"Rows dropped for lack of a next state: {dropped:,}")
        return "\n".join(lines)

    @property
    def _intervals(self) -> dict[str, Interval | None]:
        return {"value": self.value, "logged": self.logged, "gain": self.gain}

    @property
    def _rounding(self) -> float:
        return NEGLIGIBLE * max(abs(self.log["reward"]["mean"]), abs(self.logged.estimate), 1e-30)

    def _number(self, number: float, interval: Interval) -> str:
        """With two digits of the interval's width, or failing that four of the returns."""
        width, returns = interval.high - interval.low, max(map(abs, self.logged)) or 1
        digits, size = (2, width) if width > self._rounding else (4, returns)
        return f"{number:z,.{max(digits - 1 - math.floor(math.log10(size)), 0)}f}"

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = []
        for name, found in self._intervals.items():
            if found:
                estimate, low, high = (self._number(number, found) for number in found)
                rows.append((name.title(), estimate, f"{low} to {high}"))
        return rows

    def _checks(self) -> list[tuple[str, str]]:
        if (value := self.value) is None:
            return []
        found = self.diagnostics
        size = f"{found['effective_sample_size']:,.0f} of {found['rows']:,} rows"
        checks = [
            ("Uncovered share", f"{found['uncovered_share']:.1%} of the policy's decisions"),
            ("Effective sample size", size + " held out" * (self.policy is not None)),
            ("Critics", found["critics"] + ", unconverged" * (not found["critics_converged"])),
        ]
        if kind := found.get("policy_class"):
            checks.insert(0, ("Policy", kind))
        if estimators := found["estimators"]:
            each = (
                f"{k.replace('_', ' ')} {self._number(v, value)}" for k, v in estimators.items()
            )
            checks.append(("Estimators across folds", ", ".join(each)))
        return checks
