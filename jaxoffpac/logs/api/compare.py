"""Several policies on one log, and the difference between each two."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.api.evaluate import prepared
from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.diagnostics.findings import Baseline, appraise, explained
from jaxoffpac.logs.diagnostics.provenance import was_learned_from
from jaxoffpac.logs.inference.differences import Compared, differences_of, leader_of
from jaxoffpac.logs.inference.subgroups import explain
from jaxoffpac.logs.nuisance.empirical_mdp import CRITIC_STEPS
from jaxoffpac.logs.nuisance.selection import LearnerChoice, choose_learner
from jaxoffpac.logs.report.comparison import Comparison

if TYPE_CHECKING:
    from jaxoffpac.logs.policies.targets import Acting

Reader = Callable[[Decisions], "Acting"]


def compare(
    log: object,
    policy: Mapping[str, object] | None = None,
    *,
    gamma: float | None = None,
    always: Sequence[str | float] = (),
    policy_column: Sequence[str] = (),
    learner: LearnerChoice = None,
    critic_steps: int = CRITIC_STEPS,
) -> Comparison:
    """Value two or more policies as `evaluate` does, with a paired interval for each difference.

    Args:
        log: As for `evaluate`.
        policy: From names to policies, each of any kind that `evaluate` takes.
        gamma: The discount, from 0 to 1. A one-step log needs none.
        always: Actions. Taking one of them everywhere is a further policy, named after it.
        policy_column: Columns of the log. Each holds the actions of a further policy.
        learner: What fits the critics, as for `evaluate`.
        critic_steps: The most iterations that a critic may take.
    """
    readers = list(_readers({} if policy is None else policy, always, policy_column))
    check_names([name for name, _ in readers])
    log, decisions, settings = prepared("compare", log, gamma, learner, critic_steps)
    found = {name: _read(name, reader, decisions) for name, reader in readers}
    taught = {str(name) for name, each in (policy or {}).items() if was_learned_from(each, log)}

    # Each policy has the critics that `evaluate` would fit. Were they shown a rival's choices,
    # one rival that reads an outcome would bias them all.
    compared, reports, leading, shared = {}, {}, {}, None
    for name, acting in found.items():
        target, omitted = acting.target, acting.omitted
        baseline = None if target.is_covariate else shared
        if baseline is None:
            chosen = choose_learner(learner, decisions, target, critic_steps)
            baseline = Baseline(log, decisions, chosen)
            shared = shared if target.is_covariate else baseline
        appraisal = appraise(log, decisions, target, baseline.learner, omitted, baseline)
        words = explain(decisions, target).policy_in_words
        report = replace(appraisal.report, policy_in_words=words, settings=settings)
        reports[name] = report.in_sample() if name in taught else report
        appraisal = appraisal._replace(report=reports[name])
        compared[name] = Compared.of(appraisal, target, decisions.log.units, len(found))
        if name == leader_of(compared):  # The critics of many policies would not fit in memory.
            leading = {name: appraisal}
    ((leader, appraisal),) = leading.items()
    reports[leader] = explained(appraisal, decisions, found[leader].target)
    # A difference is one value minus another, so it has the values' sign.
    differences = differences_of(compared, decisions.log.units, reports[leader].rounding)
    if log.minimise:
        differences = [d.swapped()._replace(first=d.first, second=d.second) for d in differences]
    return Comparison(
        {name: report.in_user_sign() for name, report in reports.items()},
        differences,
        {name: each.joint_gain for name, each in compared.items()},
        leader,
    )


def check_names(names: Sequence[str]) -> None:
    if len(names) < 2:
        raise InputError(
            f"compare needs two or more policies, and has {len(names)}. Give them with --policy, "
            "--always and --policy-column, or use evaluate for a single one."
        )
    if twice := [name for place, name in enumerate(names) if name in names[:place]]:
        raise InputError(f"Two policies are named '{twice[0]}'. Each needs a name of its own.")


def _readers(
    policies: Mapping[str, object], actions: Sequence[str | float], columns: Sequence[str]
) -> Iterator[tuple[str, Reader]]:
    from jaxoffpac.logs.policies import functions, targets

    if not hasattr(policies, "items") or hasattr(policies, "columns"):
        raise InputError(
            f"policy is a {type(policies).__name__}; expected a dict from names to policies."
        )
    for name, policy in policies.items():
        yield str(name), functools.partial(targets.acting, policy)
    for action in np.atleast_1d(actions) if np.isscalar(actions) else actions:
        yield str(action), functools.partial(targets.always, action)
    for column in map(str, np.atleast_1d(columns)):
        yield column, functools.partial(targets.acting, functions.column_rule(column))


def _read(name: str, reader: Reader, decisions: Decisions) -> "Acting":
    try:
        return reader(decisions)
    except InputError as error:
        raise InputError(f"Policy '{name}': {error}") from error
