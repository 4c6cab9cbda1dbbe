"""Learning from a few decisions per episode: cross-fitted critics, and a class chosen on them."""

import dataclasses

import numpy as np

from jaxoffpac.logs.data.decisions import FEW_STEPS, Decisions
from jaxoffpac.logs.data.encoder import Encoder
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.learning import policy_classes
from jaxoffpac.logs.learning.export import network_policy
from jaxoffpac.logs.learning.scores import Scores
from jaxoffpac.logs.learning.settings import Learned, Training
from jaxoffpac.logs.learning.tables import learn_table
from jaxoffpac.logs.nuisance.critics import Critics, Learner, TargetPolicy
from jaxoffpac.logs.nuisance.model_critics import rare_actions
from jaxoffpac.logs.nuisance.selection import LearnerChoice, choose_learner
from jaxoffpac.logs.predict import softmax

MOST_ROWS = 200_000
STEPS = 600, 3_000
ROWS_PER_STEP = 25
ACTOR_STEP = 0.01
# Over more than a few steps, policy iteration leaves this share of the decisions ahead to the log,
# round by round. A large one steadies the first critics. A small one lets a policy pass near harm.
BEHAVIOUR_SHARES = 0.4, 0.2, 0.1, 0.05


def learn_from_scores(
    whole: Log,
    decisions: Decisions,
    wanted: LearnerChoice,
    settings: Training,
    progress: bool,
) -> Learned:
    """Fit the critics to the logging policy, and then to each better one in turn."""
    networks = bool(whole.schema.features)
    decisions = thinned(decisions, settings.seed) if networks else decisions
    log, ascent = decisions.log, for_ascent(settings, len(decisions))
    target = TargetPolicy.everywhere(decisions, np.zeros(decisions.num_actions))
    learner, encoder = (
        choose_learner(wanted, decisions, target, settings.critic_steps),
        Encoder.of(log),
    )

    def improved(target: TargetPolicy) -> tuple[policy_classes.PolicyFit, Scores, Critics]:
        critics = learner.critics(decisions, target)
        scores, fits = Scores.of(decisions, target, critics, settings), []
        if networks or (not critics.tabular and log.allowed is None and encoder.codings):
            inputs = encoder(log.states)
            alone = not networks and len(log.schema.states.columns) == 1
            fits += policy_classes.network_fits(inputs, scores, ascent, alone)
        else:
            fits.append(policy_classes.table_fit(log, scores, settings, pooled=True))
        if not networks:
            fits.insert(2, policy_classes.table_fit(log, scores, settings, pooled=False))
        return policy_classes.simplest_best(fits, log.units), scores, critics

    rounds = min(decisions.horizon or FEW_STEPS, FEW_STEPS) - 1 if decisions.gamma else 0
    own = 1.0 if decisions.is_short else 1 - BEHAVIOUR_SHARES[-1]
    if rounds and networks and not decisions.is_short:
        # The one further round shows the critics where the fitted policy itself gets stuck.
        target, rounds = _planned(decisions, learner), 1
    fit, scores, critics = improved(target)
    for _ in range(rounds):
        if network := fit.network:
            table = softmax(network(encoder(decisions.places)), log.allowed_at(decisions.places))
            index = np.arange(len(table))
        else:
            table = policy_classes.greedy_table(
                log, _values(log, scores, fit), log.counts(), settings.min_count
            )
            index = decisions.places.discrete()
        fit, scores, critics = improved(TargetPolicy(own * table, index))

    if fit.network:
        return Learned(
            network_policy(fit.network, encoder, log),
            fit.kind,
            ascent.only(*policy_classes.SETTINGS),
        )
    # A table's own training sees each pair's worth as the mean reward of a one-step log.
    pairs, values = log.pairs, np.broadcast_to(_values(log, scores, fit), log.schema.shape)
    noise = (
        critics.td_errors
        - (np.bincount(pairs, critics.td_errors) / np.maximum(np.bincount(pairs), 1))[pairs]
    )
    rewards = values.ravel()[pairs] + noise * (fit.kind == "table")
    ended = np.ones(len(log), bool)
    accounted = dict.fromkeys(("propensities", "sampling_weights", "missing", "censored"))
    log = dataclasses.replace(log, rewards=rewards, terminated=ended, **accounted)
    return learn_table(whole, log, decisions.gamma, settings, progress)._replace(kind=fit.kind)


def _planned(decisions: Decisions, learner: Learner) -> TargetPolicy:
    """Policy iteration on the critics alone, from the logging policy."""
    target = TargetPolicy.everywhere(decisions, np.zeros(decisions.num_actions))
    allowed, greedy = decisions.log.allowed_at(decisions.places), np.eye(decisions.num_actions)
    for share in BEHAVIOUR_SHARES:
        q, behaviour, _ = learner.critics(decisions, target).actions
        shown = allowed & ~rare_actions(behaviour, decisions.actions)
        shown |= allowed & ~shown.any(1, keepdims=True)
        target = TargetPolicy((1 - share) * greedy, np.where(shown, q, -np.inf).argmax(1))
    return target


def thinned(decisions: Decisions, seed: int) -> Decisions:
    """As many of the units as a policy on features has use for."""
    if len(decisions) <= MOST_ROWS:
        return decisions
    log = decisions.log.split(MOST_ROWS / len(decisions), seed)[0]
    return Decisions.of(log, decisions.gamma, decisions.horizon)


def for_ascent(settings: Training, rows: int) -> Training:
    steps = int(np.clip(rows // ROWS_PER_STEP, *STEPS))
    return settings.completed(kl_penalty=0.0, steps=steps, actor_step=ACTOR_STEP)


def _values(log: Log, scores: Scores, fit: policy_classes.PolicyFit) -> np.ndarray:
    """(S, A), or (1, A) for a constant policy."""
    if fit.kind == "constant":
        return scores.means(np.zeros(len(log), int), 1)
    return scores.means(log.states.discrete(), len(log.schema.states))
