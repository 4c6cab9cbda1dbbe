"""Learning a table, with DR-Off-PAC's own critics."""

import functools
from collections.abc import Callable

import numpy as np
import optax

from jaxoffpac.algorithms.dr_offpac import DROffPAC
from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import PRIVATE_SHARE, Log
from jaxoffpac.logs.learning.settings import Learned, Training
from jaxoffpac.logs.learning.support import SupportedProblem, allowed_counts
from jaxoffpac.logs.nuisance.empirical_mdp import normalised
from jaxoffpac.logs.policies.table_policy import TablePolicy
from jaxoffpac.logs.predict import Schema
from jaxoffpac.sweeps import sweep

BATCH_SIZES = 256, 65_536
# Gradients shrink by orders of magnitude as the policy improves, so Adam must forget them soon.
OPTIMIZER = functools.partial(optax.adam, b2=0.99, eps=1e-12)
DEFAULTS = {"kl_penalty": 0.0, "steps": 10_000, "actor_step": 0.003, "critic_step": 0.5}


def learn_table(whole: Log, log: Log, gamma: float, settings: Training, progress: bool) -> Learned:
    """A policy for all the states of `whole`, from its training part `log`."""
    problem = functools.partial(SupportedProblem.of_log, log, gamma)
    return train_table(whole, log, problem, settings, progress)


def train_table(
    whole: Log,
    log: Log,
    build: Callable[[Training], SupportedProblem],
    settings: Training,
    progress: bool,
) -> Learned:
    """Run DR-Off-PAC on the problem that `build` makes, unless no state has a choice."""
    settings = settings.completed(**DEFAULTS)
    used = settings.only("min_count", "caution", "estimator", *DEFAULTS)
    counts = allowed_counts(log)
    if not ((counts >= settings.min_count).sum(1) > 1).any():
        warning = (
            f"No state has two actions with {settings.min_count} training rows each, so the "
            "policy is the logged one. Use more data, coarser states or a lower --min-count."
        )
        return Learned(_completed(whole, normalised(counts)), "table", used, (warning,))
    problem = build(settings)
    data = problem.transitions
    pairs = np.count_nonzero(data.distribution())
    algorithm = DROffPAC(
        estimator=settings.estimator,
        optimizer=OPTIMIZER,
        actor_step=settings.actor_step,
        critic_step=settings.critic_step,
        batch_size=int(np.clip(2 ** np.round(np.log2(pairs / 2)), *BATCH_SIZES)),
        kl_penalty=(settings.kl_penalty or 0) / (np.ptp(data.rewards) or 1) or None,
    )
    result = sweep(algorithm, data, seeds=[settings.seed], steps=settings.steps, progress=progress)
    if result.diverged.any():
        raise InputError("Training diverged. Lower --critic-step or --actor-step.")
    return Learned(_completed(whole, problem.expand(np.asarray(result.policy)[0])), "table", used)


def _completed(log: Log, learned: np.ndarray) -> TablePolicy:
    """Where training saw nothing, act as the whole log does: in that state, or else overall."""
    counts = log.counts()
    allowed = np.ones(counts.shape) if log.allowed is None else log.allowed
    overall = normalised(counts.sum(0))
    # An identifier's few actions say nothing of its own that a policy should keep.
    own = counts * (log.private_share(log.states.discrete()) <= PRIVATE_SHARE)
    for fallback in (own, overall, 1):
        learned = np.where(learned.any(1, keepdims=True), learned, normalised(fallback * allowed))
    schema = Schema(log.schema.states, log.schema.actions)
    restriction = next(iter(log.restrictions), None)
    return TablePolicy(schema, learned, overall, restriction=restriction)
