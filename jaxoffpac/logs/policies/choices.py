"""What any kind of policy does at each place of a log."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxoffpac import checks
from jaxoffpac.errors import InputError
from jaxoffpac.logs.encoding import named_columns
from jaxoffpac.logs.labels import Labels
from jaxoffpac.logs.learners.empirical import normalised
from jaxoffpac.logs.learners.protocol import Choices
from jaxoffpac.logs.log import Log, Schema, States
from jaxoffpac.logs.policies import functions
from jaxoffpac.logs.policies.files import load_policy
from jaxoffpac.logs.policies.network_policy import NetworkPolicy
from jaxoffpac.logs.policies.policy import Policy, TablePolicy
from jaxoffpac.logs.policies.tree_policy import TreePolicy
from jaxoffpac.logs.reading import columns
from jaxoffpac.logs.reading.table import Table
from jaxoffpac.logs.structure import Decisions


class Acting(NamedTuple):
    choices: Choices
    omitted: np.ndarray | None = None
    """For each row of a table: whether the policy had no rule there, and so acts like the log."""


def acting(policy: Any, decisions: Decisions) -> Acting:
    """For all that `evaluate` takes as a policy."""
    match policy:
        case str() | Path():
            return acting(
                load_policy(policy) if Path(policy).is_dir() else Table(policy), decisions
            )
        case NetworkPolicy():
            found = Acting(_of_network(policy, decisions))
        case TreePolicy():
            found = Acting(_of_tree(policy, decisions))
        case TablePolicy():
            found = _of_table(policy, decisions)
        case type():
            raise InputError(f"The policy is the class {policy.__name__}; expected a fitted one.")
        case _ if hasattr(policy, "predict"):
            return acting(functions.classifier_rule(policy, decisions), decisions)
        case _ if callable(policy):
            found = Acting(functions.choices_of_rule(policy, decisions))
        case _ if hasattr(policy, "columns"):
            found = _of_table(_read_table(Table.of(policy), decisions.log), decisions)
        case _:
            found = _of_table(TablePolicy.from_array(policy), decisions)
    _check_allowed(found.choices, decisions)
    return found


def always(action: str | float, decisions: Decisions) -> Acting:
    actions, index = decisions.log.schema.actions, np.zeros(len(decisions.steps), np.int32)
    parts = [*map(str, np.ravel(action))] if np.ndim(action) else str(action).strip("()").split(",")
    if actions.texts:
        several = actions.combinations() is not None and len(parts) > 1
        label = tuple(parts) if several else action
        choices = Choices(*functions.in_log_codes([label], None, actions, index))
    else:
        try:
            chosen = checks.numbers("always", np.array([parts], float), (1, len(actions.columns)))
        except ValueError as error:
            names = ",".join(actions.columns)
            raise InputError(f"always is '{action}'; expected numbers for {names}.") from error
        choices = Choices(chosen, index)
    _check_allowed(choices, decisions)
    return Acting(choices)


def _read_table(table: Table, log: Log) -> TablePolicy:
    """A policy that is looked up by the state's columns, or else by any that the log has."""
    schema = log.schema
    if not schema.actions.texts:
        raise InputError(
            "A table cannot hold continuous actions. Use --policy-column, or a function."
        )
    taken = {table.place(name) for name in ("probability", "action", *schema.actions.columns)}
    states = columns.named(table, schema.states, "state")
    whole_state = states and all(name in table for name in states)
    named = [*schema.states.columns, *schema.features, *log.reading["ignored_columns"]]
    keys = [name for name in dict.fromkeys(named) if table.place(name) not in {None, *taken}]
    if whole_state and not any(name in table for name in schema.features):
        try:
            return TablePolicy.from_table(table, Schema(schema.states, schema.actions))
        except InputError:  # Further columns may tell a state's rows apart.
            if set(states) >= set(keys) or not set(states) <= set(keys):
                raise
    if not keys and len(table.columns) > len(taken - {None}):
        raise InputError(
            f"The policy in {table.name} has the columns {', '.join(table.columns[:30]):.400}, "
            f"and none describes the log's state, as {', '.join(named[:30]):.400} do."
        )
    return TablePolicy.from_table(table, Schema(Labels(tuple(keys), ()), schema.actions))


def _of_table(policy: TablePolicy, decisions: Decisions) -> Acting:
    log, own, size = decisions.log, policy.schema.states, len(decisions)
    if not log.schema.actions.texts:
        raise InputError("The log's actions are not of the policy's kind. Its actions are labels.")
    states, named = log.schema.states, {*log.schema.states.columns, *log.schema.features}
    others = {*log.schema.features, *log.reading["ignored_columns"]}
    if (own.columns == states.columns and states.texts) or (
        len(own.columns) == len(states.columns) == 1 and own.columns[0] not in others
    ):
        index = decisions.places.discrete()
    elif not own.columns:
        states, index = own, np.zeros(len(decisions.steps), np.int32)
    else:
        frame = functions.frame_of(decisions)
        frame = frame[[functions.column_named(frame, name) for name in own.columns]]
        rows = Table(frame.set_axis(own.columns, axis=1))
        states, index = columns.read_labels(rows, own.columns, len(frame), empty_is_label=True)
    probs, listed = policy.aligned(Schema(states, log.schema.actions))
    if log.allowed is not None and states is log.schema.states:
        counts = log.counts() * log.allowed
    else:
        counts = np.zeros(probs.shape)
        np.add.at(counts, (index[:size], log.actions), 1)
    probs = np.where(listed[:, None], probs, normalised(counts))
    further = states is not log.schema.states and not set(own.columns) <= named
    return Acting(Choices(probs, index, further), ~listed & counts.any(1))


def _of_network(policy: NetworkPolicy, decisions: Decisions) -> Choices:
    log, own, places = decisions.log, policy.schema, decisions.places
    if log.allowed is not None:
        raise InputError("A network policy cannot keep to --allowed.")
    if bool(own.actions.texts) != bool(log.schema.actions.texts):
        kind = "labels" if own.actions.texts else "continuous: add --continuous-actions"
        raise InputError(f"The log's actions are not of the policy's kind. Its actions are {kind}.")
    if own.features:
        states = States(None, _features_for(policy, log.schema, places))
    else:
        states = States(own.states.find(log.schema.states.texts)[places.discrete()])
    index = np.arange(len(states))
    if own.actions.texts:
        labels = list(own.actions.texts)
        return Choices(
            *functions.in_log_codes(labels, policy.probs(states), log.schema.actions, index)
        )
    if set(own.actions.columns) != set(names := log.schema.actions.columns):
        raise InputError(
            f"The policy acts on {', '.join(own.actions.columns)}. Name those with --action."
        )
    return Choices(policy.quantities(states)[:, [*map(own.actions.columns.index, names)]], index)


def _of_tree(policy: TreePolicy, decisions: Decisions) -> Choices:
    schema = decisions.log.schema
    if not schema.actions.texts:
        raise InputError("The log's actions are not of the policy's kind. Its actions are labels.")
    index = policy.tree.actions(_features_for(policy, schema, decisions.places))
    labels = list(policy.schema.actions.texts)
    return Choices(*functions.in_log_codes(labels, None, schema.actions, index))


def _features_for(policy: Policy, schema: Schema, places: States) -> np.ndarray:
    """The log's named columns, in the policy's order and codes."""
    present = {column.name: column for column in named_columns(schema, places)}
    features, needed = np.full((len(places), len(policy.schema.features)), np.nan), policy.needed
    for name, values in zip(policy.schema.features, features.T, strict=True):
        if name not in needed:
            continue
        if name not in present:
            raise InputError(f"The policy needs the column '{name}'. Name it with --features.")
        column, labels = present[name], policy.schema.categories_of(name)
        values[:] = column.numbers() if labels is None else column.codes_in(labels)
        if column.labels is not None and np.isnan(values).all():
            raise InputError(f"The policy needs numbers in the column '{name}', which holds text.")
    return features


def _check_allowed(choices: Choices, decisions: Decisions) -> None:
    schema, allowed = decisions.log.schema, decisions.log.allowed
    if allowed is None:
        return
    size = len(choices.table)
    met = np.unique(decisions.places.discrete().astype(np.int64) * size + choices.index)
    if (barred := (choices.table[met % size] > 0) & ~allowed[met // size]).any():
        place, action = np.argwhere(barred)[0]
        raise InputError(
            f"The policy takes '{schema.actions.name(action)}' in state "
            f"'{schema.states.name(int(met[place]) // size)}', which --allowed forbids."
        )
