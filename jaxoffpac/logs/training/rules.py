"""Learning rules: a tree over the log's own columns, on the doubly robust scores."""

from collections.abc import Sequence

import numpy as np

from jaxoffpac.logs.codings import Column
from jaxoffpac.logs.encoding import feature_columns, state_columns
from jaxoffpac.logs.labels import Labels
from jaxoffpac.logs.learners.choice import Wanted, choose_learner
from jaxoffpac.logs.learners.protocol import Choices
from jaxoffpac.logs.log import Schema
from jaxoffpac.logs.policies.choices import acting
from jaxoffpac.logs.policies.tree_policy import TreePolicy
from jaxoffpac.logs.structure import Decisions
from jaxoffpac.logs.training.gains import Scores, logged_chances
from jaxoffpac.logs.training.scored import thinned
from jaxoffpac.logs.training.settings import Learned, Training
from jaxoffpac.logs.training.tree_search import Search

# What a question must earn, in standard errors of the scores' total.
QUESTION_COST = 0.6


def learn_rules(
    decisions: Decisions, wanted: Wanted, settings: Training, full: Learned | None
) -> Learned:
    """Over several steps, the scores are the advantages of a `full` policy that it simplifies."""
    decisions = thinned(decisions, settings.seed) if decisions.log.schema.features else decisions
    log, schema = decisions.log, decisions.log.schema
    choices = Choices.everywhere(decisions, np.zeros(decisions.num_actions))
    choices = acting(full.policy, decisions).choices if full else choices
    learner = choose_learner(wanted, decisions, choices, settings.critic_steps)
    critics = learner.critics(decisions, choices)
    scores = Scores.of(decisions, choices, critics, settings)
    gains = scores.shares[:, None] * (scores.gains - scores.gains.max(1, keepdims=True))
    noise = scores.shares * critics.noise / logged_chances(decisions, critics)
    # Where nothing is random, rounding must not pass for a reason to ask.
    cost = QUESTION_COST * float(np.linalg.norm(noise)) - 1e-9 * gains.sum()

    columns = feature_columns(schema, log.states)
    columns += map(_in_order, state_columns(schema, log.states))
    tree = Search(cost, settings.min_count).tree(columns, gains, settings.rules or 0)
    names, labels = tuple(each.name for each in columns), (each.labels for each in columns)
    own = Schema(Labels((), ()), schema.actions, names, tuple(filter(None, labels)))
    policy = TreePolicy(own, tree, names)
    if source := log.source:
        asked = {names[question.column] for question in tree.questions()}
        storage = tuple(source.storage(name) if name in asked else "text" for name in names)
        policy = TreePolicy(own, tree, tuple(map(source.header, names)), storage)
    used = settings.only("rules", "min_count", "caution", "estimator")
    warnings = _twins(policy, log.source.columns if log.source else names)
    if full is None:
        return Learned(policy, "rules", used, warnings)
    return Learned(policy, "rules", full.used | used, (*full.warnings, *warnings), (full.policy,))


def _twins(policy: TreePolicy, columns: Sequence[str]) -> tuple[str, ...]:
    asked = sorted({policy.headers[question.column] for question in policy.tree.questions()})
    return tuple(
        f"SQL cannot tell the column '{header}' from '{other}'. Rename or drop '{other}' before "
        "you run policy.sql."
        for header in asked
        for other in columns
        if other != header and other.lower() == header.lower()
    )


def _in_order(column: Column) -> Column:
    """Labels that are all numbers, as numbers, so that a rule can name a range of them."""
    labels = column.labels or ()
    spelled = column._replace(values=np.arange(len(labels))).numbers()
    is_ordered = len(np.unique(spelled)) == len(labels) > 2 and np.isfinite(spelled).all()
    return Column(column.name, column.numbers()) if is_ordered else column
