"""The report's sections on what a budget, or the simplicity of rules, costs."""

import itertools

import numpy as np

from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.diagnostics.findings import Appraisal
from jaxoffpac.logs.learning.budget import Budget
from jaxoffpac.logs.learning.settings import Learned
from jaxoffpac.logs.learning.validation import Trial
from jaxoffpac.logs.policies.policy import Policy
from jaxoffpac.logs.policies.targets import acting
from jaxoffpac.logs.report.blocks import Curve, Grid, Paragraph, Section

CURVE_NOTE = Paragraph(
    "Each point is the same ordering of the rows, cut off at another cap. Where the curve is flat, "
    "the policy has no use for more. Each interval holds by itself, so a cap that you pick for its "
    "high estimate will do somewhat worse than it shows.",
    minor=True,
)


def simplification(rules: Appraisal, trial: Trial) -> Section:
    """The paired difference between the rules and the policy that they were fitted to."""
    full, scale = trial.alternative(0), rules.report.scale
    assert full.report.value
    assert rules.report.value
    lead = full.report.value.estimate - rules.report.value.estimate
    both = *full.extremes, *rules.extremes
    paired = full.value.minus(rules.value)._replace(mean=lead)
    cost = paired.interval(trial.design.decisions.log.units, (min(both), max(both)))
    trusted = full.report.trusted and rules.report.trusted
    summary = f"The full policy's lead over its simplified rules is {cost.in_words(scale)}."
    if not trusted:
        summary += " That is not to be trusted, since one of the two estimates is not."
    elif cost.low <= rules.report.rounding:
        summary += " So the rules are not shown to cost anything."
    own, simple = (each.report.in_user_sign().value for each in (full, rules))
    assert own
    assert simple
    rows = [("Full policy", own.in_words(scale)), ("Rules", simple.in_words(scale))]
    entry = {"full_value": own._asdict(), "cost": cost._asdict(), "trusted": trusted}
    blocks = [Grid(rows, ("", "Value (95% interval)"))]
    return Section("The cost of simple rules", summary, blocks, {"simplification": entry})


def spending(budget: Budget, learned: Learned, everyone: Decisions, trial: Trial | None) -> Section:
    """How much of the budget is used, and with a `trial`, the gain under other caps."""

    def shares(policy: Policy) -> np.ndarray:
        target = acting(policy, everyone).target
        return np.average(target.table[target.index[: len(everyone)]], 0, everyone.log.masses)

    used, blocks, entries = shares(learned.policy), [], {}
    for code, cap in budget.caps.items():
        entries[budget.actions[code]] = {"max_share": cap, "share": float(used[code]), "curve": []}
    variations = enumerate(budget.variations(everyone.log)) if trial else ()
    for code, points in itertools.groupby(variations, lambda point: point[1][0]):
        assert trial
        action, caps, gains, rows = budget.actions[code], [], [], []
        for place, (_, varied) in points:
            report, cap = trial.alternative(place).report, varied.caps[code]
            assert report.gain
            share, trusted = float(shares(learned.alternatives[place])[code]), report.trusted
            caps.append(100 * cap)
            gains.append(report.gain)
            shown = report.gain.in_words(report.scale) + ", not trusted" * (not trusted)
            rows.append((_percent(cap), _percent(share), shown))
            entries[action]["curve"].append(
                {
                    "max_share": cap,
                    "share": share,
                    "gain": report.gain._asdict(),
                    "trusted": trusted,
                }
            )
        labels = f"Cap on the share of {action!r:.30}, in %", "Gain, with its 95% interval"
        blocks += [
            Curve("The gain against the budget", *labels, caps, gains, 100 * budget.caps[code]),
            Grid(rows, ("Cap", "Used", "Gain (95% interval)")),
        ]
    sentences = (
        f"The policy gives {name!r} to {_percent(each['share'])} of the log's rows, and may give "
        f"it to {_percent(each['max_share'])}."
        for name, each in entries.items()
    )
    blocks += [CURVE_NOTE] * bool(blocks)
    return Section("The budget", " ".join(sentences), blocks, {"budget": entries})


def _percent(share: float) -> str:
    return f"{round(100 * share, 2):.3g}%"
