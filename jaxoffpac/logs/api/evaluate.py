"""The value of any policy, from a log alone."""

import dataclasses
from typing import Any

from jaxoffpac import checks
from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.decisions import Decisions, discount_for, find_horizon
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.diagnostics.findings import assess
from jaxoffpac.logs.diagnostics.provenance import was_learned_from
from jaxoffpac.logs.nuisance.empirical_mdp import CRITIC_STEPS
from jaxoffpac.logs.nuisance.selection import LearnerChoice, check_learner
from jaxoffpac.logs.reading.assembly import as_log
from jaxoffpac.logs.report.report import Report, Setting


def evaluate(
    log: Any,
    policy: Any = None,
    *,
    gamma: float | None = None,
    always: str | float | None = None,
    policy_column: str | None = None,
    learner: LearnerChoice = None,
    critic_steps: int = CRITIC_STEPS,
) -> Report:
    """Estimate a policy's expected return, the logged return and the gain, with 95% intervals.

    Args:
        log: From `read_log`, or anything that it reads with the default column names. On rows
            that the policy was learned from, no gain can be established.
        policy: A function from a data frame of the log's rows to their actions, or to a data frame
            with a column of probabilities for each action; a fitted scikit-learn classifier; a
            policy or folder from `improve`; a file or data frame like `policy.csv`, over any of
            the log's columns; or (S, A) probabilities for states and actions numbered from 0.
        gamma: The discount, from 0 to 1. A one-step log needs none.
        always: In place of `policy`, the one action to take everywhere.
        policy_column: In place of `policy`, the log's column that holds each row's action.
        learner: What fits the critics: "table", "linear", "trees", "network" or a scikit-learn
            estimator. By default, cross-validation chooses.
        critic_steps: The most iterations that a critic may take.
    """
    from jaxoffpac.logs.policies import functions, targets

    if sum(each is not None for each in (policy, always, policy_column)) != 1:
        raise InputError("Give exactly one of --policy, --always and --policy-column.")
    log, decisions, settings = prepared("evaluate", log, gamma, learner, critic_steps)
    if policy_column is not None:
        policy = functions.column_rule(policy_column)
    found = (
        targets.acting(policy, decisions) if always is None else targets.always(always, decisions)
    )
    report = assess(log, decisions, found.target, learner, critic_steps, found.omitted)
    given = {"always": always, "policy_column": policy_column}
    settings |= {key: str(value) for key, value in given.items() if value is not None}
    report = dataclasses.replace(report, settings=settings).in_user_sign()
    return report.in_sample() if was_learned_from(policy, log) else report


def prepared(
    command: str, source: object, gamma: float | None, learner: LearnerChoice, critic_steps: int
) -> tuple[Log, Decisions, dict[str, Setting]]:
    """The log, its decisions, and the checked settings as a report shows them."""
    if checks.indices("critic_steps", [critic_steps], 1, None)[0] < 1:
        raise InputError("critic_steps must be 1 or more.")
    log = as_log(source)
    name = check_learner(learner, log)
    decisions = Decisions.of(log, discount_for(log, gamma), find_horizon(log))
    settings = {"command": command, "gamma": decisions.gamma, "critic_steps": int(critic_steps)}
    return log, decisions, settings | {"learner": name}
