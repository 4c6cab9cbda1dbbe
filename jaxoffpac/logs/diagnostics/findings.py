"""One path from a policy's choices to its report: learner, scores, intervals, checks."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.columns import feature_columns
from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.data.design import is_identifier
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.data.summary import summarise
from jaxoffpac.logs.diagnostics import critic_checks
from jaxoffpac.logs.diagnostics.leakage import refuse_hindsight
from jaxoffpac.logs.diagnostics.log_checks import log_warnings
from jaxoffpac.logs.diagnostics.overlap import counted_coverage
from jaxoffpac.logs.inference import bias, scores
from jaxoffpac.logs.inference.behaviour import logged_value, logging_critics
from jaxoffpac.logs.inference.conditions import listing
from jaxoffpac.logs.inference.intervals import Estimate, Interval, widest
from jaxoffpac.logs.inference.sensitivity import sensitivity_of
from jaxoffpac.logs.inference.subgroups import explain
from jaxoffpac.logs.nuisance.critics import Critics, EstimatorValues, Learner, TargetPolicy
from jaxoffpac.logs.nuisance.selection import LearnerChoice, choose_learner
from jaxoffpac.logs.report.report import Report

MAX_OMITTED_SHARE = 0.05
COPIED = (
    "The policy takes the logged action in every row, so it was taken to be the logging policy."
)


class Appraisal(NamedTuple):
    report: Report
    """With its figures and checks, and no explanation."""
    value: Estimate
    leads: list[Estimate]
    """The ways to reckon the gain. Its interval holds all of theirs."""
    critics: Critics
    extremes: tuple[float, float]


@dataclasses.dataclass
class Baseline:
    """The parts of a report that no policy changes."""

    whole: Log
    decisions: Decisions
    learner: Learner

    @functools.cached_property
    def logged(self) -> Estimate:
        return logged_value(self.decisions, self.learner, lambda: self.critics)

    @functools.cached_property
    def critics(self) -> Critics:
        """Of the logging policy, valued like any other."""
        return logging_critics(self.decisions, self.learner)

    @functools.cached_property
    def warnings(self) -> list[str]:
        return log_warnings(self.whole, self.decisions.gamma)


def assess(
    whole: Log,
    decisions: Decisions,
    target: TargetPolicy,
    wanted: LearnerChoice,
    steps: int,
    omitted: np.ndarray | None = None,
) -> Report:
    """The report on `decisions`, which are all or part of the log `whole`."""
    learner = choose_learner(wanted, decisions, target, steps)
    return explained(appraise(whole, decisions, target, learner, omitted), decisions, target)


def explained(appraisal: Appraisal, decisions: Decisions, target: TargetPolicy) -> Report:
    report, _, _, critics, extremes = appraisal
    words, groups, changes, _ = explain(decisions, target, critics, extremes)
    gain = report.gain.estimate if report.gain else 0.0
    return dataclasses.replace(
        report,
        policy_in_words=words,
        groups=groups,
        changes=changes,
        sensitivity=sensitivity_of(decisions, target, critics, gain * (gain > report.rounding)),
    )


def appraise(
    whole: Log,
    decisions: Decisions,
    target: TargetPolicy,
    learner: Learner,
    omitted: np.ndarray | None = None,
    baseline: Baseline | None = None,
) -> Appraisal:
    """Several policies on the same rows can share a `baseline`."""
    baseline = baseline or Baseline(whole, decisions, learner)
    if target.copies_the_log(decisions):
        return _as_logged(baseline)
    log, units = decisions.log, decisions.log.units
    refuse_hindsight(decisions, target)
    decisions, _, critics, _ = nuisances = bias.fitted(decisions, target, learner)
    value, logged = scores.policy_value(decisions, critics), baseline.logged
    if not np.isfinite([value.mean, logged.mean]).all():
        raise InputError("The critics diverged on this log. Lower gamma, or try --learner linear.")
    errors = (each.standard_error(units) for each in (value, value.minus(logged)))
    shifts, biased = bias.checked(nuisances, min(errors))
    critics = critics._replace(
        extra_errors=np.r_[critics.extra_errors, shifts],
        coverage=counted_coverage(decisions, target, critics),
    )
    value, extremes = scores.policy_value(decisions, critics), _surprises(whole, log, critics)
    leads = [value.minus(logged)]
    warnings, notes = [*baseline.warnings, *biased], _notes(whole, decisions, critics)
    if critics.markov and decisions.horizon != 1 and scores.has_returns(log):
        # The logging policy is valued like any other, so that the critics' fault is no gain.
        leads.append(value.minus(scores.policy_value(decisions, baseline.critics)))
    interval, estimators = (
        value.interval(units, extremes),
        learner.estimators(decisions, target, critics),
    )
    warnings += critic_checks.critic_warnings(decisions, target, critics, interval, estimators)
    if omitted is not None and omitted.any():
        visits = np.maximum(critics.visits, 0)
        share = visits @ omitted[target.index[: len(log)]] / visits.sum()
        (warnings if share > MAX_OMITTED_SHARE else notes).append(
            f"The policy omits {omitted.sum():,} of the log's states, with {share:.1%} of its "
            "visits. It was taken to act like the log there."
        )
    interval = _possible(interval, whole, decisions)
    gain = widest(interval.estimate - logged.mean, [x.interval(units, extremes) for x in leads])
    report = Report(
        value=interval,
        logged=_possible(logged.interval(units, extremes), whole, decisions),
        gain=gain,
        warnings=warnings,
        diagnostics=_diagnostics(decisions, critics, estimators),
        changes=[],
        log=summarise(whole) | {"assumptions": notes},
        settings={},
    )
    return Appraisal(report, value, leads, critics, extremes)


def untested(
    decisions: Decisions, target: TargetPolicy, wanted: LearnerChoice, steps: int
) -> Report:
    """The logged return alone: on the rows that chose it, a policy looks better than it is."""
    log = decisions.log
    logged = Baseline(log, decisions, choose_learner(wanted, decisions, target, steps)).logged
    extremes = scores.extreme_errors(log, log, log.rewards - log.rewards.mean())
    interval = _possible(logged.interval(log.units, extremes), log, decisions)
    words, groups, changes, _ = explain(decisions, target)
    warnings, summary = log_warnings(log, decisions.gamma), summarise(log)
    return Report(
        None,
        interval,
        None,
        warnings,
        {},
        changes,
        summary,
        {},
        policy_in_words=words,
        groups=groups,
    )


def _as_logged(baseline: Baseline) -> Appraisal:
    """A policy that did just what was logged has earned just what was logged."""
    whole, decisions, logged = baseline.whole, baseline.decisions, baseline.logged
    critics = baseline.critics
    extremes = _surprises(whole, decisions.log, critics)
    interval = _possible(logged.interval(decisions.log.units, extremes), whole, decisions)
    notes = [*_notes(whole, decisions, critics), COPIED]
    report = Report(
        value=interval,
        logged=interval,
        gain=Interval(0.0, 0.0, 0.0),
        warnings=[*baseline.warnings],
        diagnostics=_diagnostics(decisions, critics, None),
        changes=[],
        log=summarise(whole) | {"assumptions": notes},
        settings={},
    )
    no_lead = logged.minus(logged)._replace(extra_variance=0.0)
    return Appraisal(report, logged, [no_lead], critics, extremes)


def _surprises(whole: Log, log: Log, critics: Critics) -> tuple[float, float]:
    """A pseudo-outcome's inverse weight counts as the row's weight, not as its surprise."""
    errors = critics.residuals / np.maximum(critics.attrition.observed, 1)
    return scores.extreme_errors(whole, log, errors)


def _possible(interval: Interval, whole: Log, decisions: Decisions) -> Interval:
    """Cut to the possible returns, where the rewards have shown their range."""
    if not scores.has_few_rewards(whole) or np.ptp(whole.rewards) == 0:
        return interval
    least, most = (float(each[0]) for each in decisions.possible_returns(whole))
    if interval.low > most or interval.high < least:
        return interval
    return Interval(*np.clip(interval, least, most).tolist())


def _notes(whole: Log, decisions: Decisions, critics: Critics) -> list[str]:
    log, notes = decisions.log, list(whole.reading["assumptions"])
    kind = {"blocks": "blocks of consecutive rows", "units": "units"}.get(
        log.unit_kind, "rows" if decisions.horizon == 1 else "episodes"
    )
    held = "held-out " * (len(log) < len(whole))
    notes.append(f"The intervals take {log.units.max() + 1:,} {held}{kind} as independent.")
    if (decisions.horizon or 0) > 1:
        notes.append(
            f"Episodes terminate by step {decisions.horizon:,}, so the critics see the step."
        )
    if decisions.history:
        seen = listing([each.name for each in decisions.history])
        notes.append(f"Outcomes depend on the past, so the critics also see {seen}.")
    for column in feature_columns(log.schema, decisions.places):
        if column.labels is not None and is_identifier(column, decisions):
            notes.append(
                f"Most labels of '{column.name}' occur in one {kind.removesuffix('s')} only, so "
                "the estimates are not adjusted for it."
            )
    if log.propensities is not None and not decisions.num_actions:
        notes.append("The propensities were not used: they apply to discrete actions only.")
    return notes


def _diagnostics(
    decisions: Decisions, critics: Critics, estimators: EstimatorValues | None
) -> dict:
    return {
        "rows": len(decisions),
        "units": int(decisions.log.units.max()) + 1,
        "horizon": decisions.horizon,
        "uncovered_share": critics.coverage.uncovered,
        "uncovered_limit": critic_checks.uncovered_limit(critics),
        "effective_sample_size": critic_checks.effective_sample_size(critics),
        "support": critics.coverage.support,
        "critics": critics.name,
        "critics_converged": critics.converged,
        "critic_steps": critics.steps,
        "estimators": estimators and estimators._asdict(),
        "disagreement": estimators and max(estimators) - min(estimators),
    }
