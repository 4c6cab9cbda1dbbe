"""From a log to a better policy, with an honest estimate of its value."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.decisions import (
    FEW_STEPS,
    FOLDS,
    Decisions,
    discount_for,
    find_horizon,
    step_numbers,
)
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.data.summary import summarise
from jaxoffpac.logs.diagnostics.findings import explained, untested
from jaxoffpac.logs.diagnostics.provenance import provenance
from jaxoffpac.logs.inference.bias import fitted
from jaxoffpac.logs.learning.budget import Budget
from jaxoffpac.logs.learning.budgeted import learn_within_budget
from jaxoffpac.logs.learning.networks import learn_network
from jaxoffpac.logs.learning.policy_iteration import learn_from_scores
from jaxoffpac.logs.learning.rules import learn_rules
from jaxoffpac.logs.learning.settings import ESTIMATING, Learned, Training
from jaxoffpac.logs.learning.stages import learn_stages
from jaxoffpac.logs.learning.tables import learn_table
from jaxoffpac.logs.learning.validation import CrossFitted, HeldOut, Trial
from jaxoffpac.logs.nuisance.selection import LearnerChoice, check_learner
from jaxoffpac.logs.policies.targets import acting
from jaxoffpac.logs.reading.assembly import as_log
from jaxoffpac.logs.report.report import Report
from jaxoffpac.logs.report.tradeoffs import simplification, spending

# Up to this many discounted steps per episode, a few rounds of given critics reach far enough.
SHORT_REACH, FEW_ACTIONS = 12, 8
MOST_SCORED_PAIRS = 50_000_000
CROSS_FITTED = (
    "The policy learned from every row. Its value is that of the same training on four fifths of "
    "them, with each fifth in turn as the test. The groups describe the policy itself, on rows "
    "that it learned from, so their gains may run high."
)


def improve(
    log: Any,
    *,
    gamma: float | None = None,
    learner: LearnerChoice = None,
    max_share: Mapping[str, float] | Mapping[int, float] | None = None,
    progress: bool = False,
    **training: Any,
) -> Report:
    """Learn a policy from a log with DR-Off-PAC, and value it on rows that training did not see.

    Args:
        log: From `read_log`, or anything that it reads with the default column names.
        gamma: The discount, from 0 to 1. A one-step log needs none.
        learner: What fits the cross-fitted critics: "table", "linear", "trees", "network" or a
            scikit-learn estimator. By default, cross-validation chooses.
        max_share: A budget for a one-step log: from actions to the largest share of the decisions
            that each may take.
        progress: Show a progress bar on standard error.
        training: Settings, as the command line's flags: `rules=2`, `cross_fit=True`,
            `min_count=30`.

    Returns:
        A report whose `policy` is the learned one and whose `save` writes both.
    """
    settings, log = Training.of(training), as_log(log)
    settings = settings.for_log(log)
    name, gamma, horizon = check_learner(learner, log), discount_for(log, gamma), find_horizon(log)
    budget = None if max_share is None or max_share == {} else Budget.of(log, max_share)
    _check(log, settings, budget)

    def learn(seen: Log) -> Learned:
        if budget:
            decisions = Decisions.of(seen, gamma, horizon)
            return learn_within_budget(log, decisions, learner, settings, budget)
        if log.schema.stages:
            return learn_stages(Decisions.of(seen, gamma, horizon), learner, settings)
        if not settings.rules:
            return _learn(log, seen, gamma, horizon, learner, settings, progress)
        is_direct = horizon == 1 or gamma == 0
        full = None if is_direct else _learn(log, seen, gamma, horizon, learner, settings, progress)
        return learn_rules(Decisions.of(seen, gamma, horizon), learner, settings, full)

    tested, seen = log, log
    if settings.holdout and not settings.all_data:
        tested, seen = log.split(settings.holdout, settings.seed)
    learned = learn(seen)
    decisions, trial, sections = Decisions.of(tested, gamma, horizon), None, []
    target = acting(learned.policy, decisions).target
    if settings.all_data:
        report = untested(decisions, target, learner, settings.critic_steps)
    else:
        crossing = settings.cross_fit
        design = CrossFitted.of(decisions, learn) if crossing else HeldOut(decisions, learned)
        trial = Trial(log, design, learner, settings.critic_steps)
        appraisal = trial.appraisal(lambda each: each.policy)
        # The groups describe the policy that is saved, not those of the folds.
        critics = (
            fitted(decisions, target, trial.learner).critics if crossing else appraisal.critics
        )
        report = explained(appraisal._replace(critics=critics), decisions, target)
        if settings.rules and learned.alternatives:
            sections.append(simplification(appraisal, trial))
    if budget:
        sections.append(spending(budget, learned, Decisions.of(log, gamma, horizon), trial))

    notes = [*report.log["assumptions"], *settings.notes(learned.used)]
    notes += [CROSS_FITTED] * bool(settings.cross_fit)
    used = {"command": "improve", "gamma": gamma, "learner": name, **settings.only(*ESTIMATING)}
    report = dataclasses.replace(
        report,
        warnings=[*learned.warnings, *report.warnings],
        diagnostics=report.diagnostics | {"policy_class": learned.kind},
        log=summarise(log, settings.min_count) | {"assumptions": notes},
        policy=dataclasses.replace(learned.policy, learned_from=provenance(log, seen)),
        settings=used | learned.used | ({"max_share": budget.max_share} if budget else {}),
        policy_in_words=str(learned.policy) if settings.rules else report.policy_in_words,
        sections=(*report.sections, *sections),
    )
    return report.in_user_sign()


def _check(log: Log, settings: Training, budget: Budget | None) -> None:
    """Refuse what training would find impossible."""
    columns = log.schema.states.columns
    if settings.rules:
        if not log.schema.actions.texts:
            raise InputError("--rules needs actions that are labels. Put the amounts into bands.")
        if budget:
            raise InputError(
                "Rules cannot keep to --max-share, since each gives one action to all whom it "
                "describes. Leave out --rules or --max-share."
            )
    elif len(columns) > 1 and (taken := {"action", "probability"} & set(columns)):
        raise InputError(f"policy.csv needs the name '{taken.pop()}'. Rename that state column.")
    if settings.cross_fit and (count := log.units.max() + 1) < FOLDS:
        raise InputError(f"--cross-fit needs {FOLDS} {log.unit_kind}, and there are {count}.")


def _learn(
    whole: Log,
    log: Log,
    gamma: float,
    horizon: int | None,
    learner: LearnerChoice,
    settings: Training,
    progress: bool,
) -> Learned:
    """Given critics serve a short horizon. Over a long one, DR-Off-PAC learns its own."""
    states, actions = log.schema.shape
    networks = not actions or bool(log.schema.features)
    reach = (gamma ** step_numbers(log)).sum() / log.num_episodes if horizon else _reach(log, gamma)
    if networks:
        quick = reach <= SHORT_REACH and actions <= FEW_ACTIONS
        # DR-Off-PAC's own networks know no masks.
        scored = actions > 1 and (quick or (horizon or math.inf) <= FEW_STEPS)
        scored = scored or log.allowed is not None
    else:
        # With a single state and no more to adjust for, a table's own critics are the same.
        plain = states == 1 and horizon == 1 and not log.schema.features
        few = horizon is not None and horizon <= FEW_STEPS and not plain
        scored = few and actions > 1 and len(log) * actions <= MOST_SCORED_PAIRS
    if not (scored or networks):
        return learn_table(whole, log, gamma, settings, progress)
    learn = learn_from_scores if scored else learn_network
    return learn(whole, Decisions.of(log, gamma, horizon), learner, settings, progress)


def _reach(log: Log, gamma: float) -> float:
    """The discounted steps of an episode, were its chance of ending the same at each."""
    return 1 / max(1 - gamma * (1 - log.terminated.mean()), 1e-12)
