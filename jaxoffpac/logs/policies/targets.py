"""What any kind of policy does at each place of a log."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxoffpac import checks
from jaxoffpac.checks import is_many
from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.columns import LogRows, crossed
from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.data.log import Log, States, stage_numbers
from jaxoffpac.logs.data.restriction import allowed_in, distinct_masks
from jaxoffpac.logs.nuisance.critics import TargetPolicy
from jaxoffpac.logs.nuisance.empirical_mdp import normalised
from jaxoffpac.logs.policies import functions
from jaxoffpac.logs.policies.files import load_policy
from jaxoffpac.logs.policies.frames import frame_of
from jaxoffpac.logs.policies.network_policy import NetworkPolicy
from jaxoffpac.logs.policies.permission import permitted
from jaxoffpac.logs.policies.policy import Policy
from jaxoffpac.logs.policies.staged_policy import StagedPolicy
from jaxoffpac.logs.policies.table_policy import TablePolicy
from jaxoffpac.logs.policies.tree_policy import TreePolicy
from jaxoffpac.logs.predict import Labels, Schema, folded, within
from jaxoffpac.logs.reading import columns
from jaxoffpac.logs.reading.table import Table
from jaxoffpac.logs.reading.user_functions import column_named


class Acting(NamedTuple):
    target: TargetPolicy
    omitted: np.ndarray | None = None
    """For each row of a table: whether the policy had no rule there, and so acts like the log."""


def acting(policy: Any, decisions: Decisions) -> Acting:
    """For all that `evaluate` takes as a policy."""
    match policy:
        case str() | Path():
            return acting(
                load_policy(policy) if Path(policy).is_dir() else Table(policy), decisions
            )
        case StagedPolicy():
            found = Acting(_of_stages(policy, decisions))
        case NetworkPolicy() | TreePolicy():
            found = Acting(_of_rule(policy, decisions.log, decisions.places))
        case Mapping() if all(map(np.isscalar, policy.values())):
            return always(policy, decisions)
        case Mapping():
            return acting(functions.by_stage(policy, decisions), decisions)
        case TablePolicy():
            found = _of_table(policy, decisions)
        case type():
            raise InputError(f"The policy is the class {policy.__name__}; expected a fitted one.")
        case _ if hasattr(policy, "predict"):
            return acting(functions.classifier_rule(policy, decisions.log), decisions)
        case _ if callable(policy):
            found = Acting(functions.target_of_function(policy, decisions))
        case _ if hasattr(policy, "columns"):
            found = _of_table(_read_table(Table.of(policy), decisions.log), decisions)
        case _ if hasattr(policy, "index") and hasattr(policy, "dtype"):
            return acting(lambda _: policy, decisions)
        case _:
            found = _of_table(TablePolicy.from_array(policy), decisions)
    return found._replace(target=permitted(found.target, decisions))


def always(action: Any, decisions: Decisions) -> Acting:
    if decisions.log.schema.stages or isinstance(action, Mapping):
        return _always_by_stage(action, decisions)
    actions, index = decisions.log.schema.actions, np.zeros(len(decisions.steps), np.int32)
    parts = [*map(str, np.ravel(action))] if np.ndim(action) else str(action).strip("()").split(",")
    if actions.texts:
        several = actions.combinations() is not None and len(parts) > 1
        label = tuple(parts) if several else action
        target = TargetPolicy(*functions.in_log_codes([label], None, actions, index))
    else:
        try:
            chosen = checks.numbers("always", np.array([parts], float), (1, len(actions.columns)))
        except ValueError as error:
            names = ",".join(actions.columns)
            raise InputError(f"always is '{action}'; expected numbers for {names}.") from error
        target = TargetPolicy(chosen, index)
    return Acting(permitted(target, decisions))


def _always_by_stage(action: Any, decisions: Decisions) -> Acting:
    """One action for all stages, or one for each: in a dict, in a list or between commas."""
    schema = decisions.log.schema
    names = [stage.action for stage in schema.stages]
    if not isinstance(action, Mapping):
        parts = [*action] if is_many(action) else str(action).strip("()").split(",")
        if not is_many(action) and schema.actions.find([action])[0] >= 0:
            parts = [action] * len(names)
        if len(parts) != len(names):
            known = ", ".join(text for (text,) in schema.actions.texts[:20])
            raise InputError(
                f"always is '{action}'; expected one of {known:.400}, or one for each of "
                f"{', '.join(names)} with commas between."
            )
        action = dict(zip(names, parts, strict=True))
    found = functions.target_of_function(functions.by_stage(action, decisions), decisions)
    return Acting(permitted(TargetPolicy(found.table, found.index), decisions))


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
        frame = frame_of(decisions)
        frame = frame[[column_named(frame, name) for name in own.columns]]
        rows = Table(frame.set_axis(own.columns, axis=1))
        states, index = columns.read_labels(rows, own.columns, len(frame), empty_is_label=True)
    probs, listed = policy.aligned(Schema(states, log.schema.actions))
    further = states is not log.schema.states and not set(own.columns) <= named
    counts = np.zeros(probs.shape)
    np.add.at(counts, (index[:size], log.actions), 1)
    if log.allowed is not None or policy.restriction:
        keys, index, allowed = _by_mask(policy, decisions, index, states is log.schema.states)
        probs, listed, counts = probs[keys], listed[keys], counts[keys] * allowed
        probs = within(probs, allowed) if policy.restriction else probs
    probs = np.where(listed[:, None], probs, normalised(counts))
    return Acting(TargetPolicy(probs, index, further), ~listed & counts.any(1))


def _by_mask(
    policy: TablePolicy, decisions: Decisions, index: np.ndarray, by_state: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct pair of a table's row and a mask: its row, each place's pair, and its mask."""
    log, places = decisions.log, decisions.places
    if by_state := by_state and not log.schema.features:
        places = States(codes := np.arange(len(log.schema.states)), None, codes)
    allowed = log.allowed_at(places)
    if own := policy.restriction:
        allowed = allowed_in(own, log, places)[:, own.schema.actions.find(log.schema.actions.texts)]
    if by_state:
        return places.discrete(), index, allowed
    pairs = crossed(index, distinct_masks(allowed)[1])
    examples = np.unique(pairs, return_index=True)[1]
    return index[examples], pairs, allowed[examples]


def _of_stages(policy: StagedPolicy, decisions: Decisions) -> TargetPolicy:
    log, names = decisions.log, [*policy.stages]
    if [folded(stage.action) for stage in log.schema.stages] != [*map(folded, names)]:
        raise InputError(f"The policy decides {', '.join(names)}. Name those with --stages.")
    return target_by_stage(dict(enumerate(policy.rules)), decisions)


def target_by_stage(rules: Mapping[int, Policy], decisions: Decisions) -> TargetPolicy:
    """A stage that has no rule is left to the logging policy."""
    log, parts = decisions.log, []
    numbers = stage_numbers(log.schema, decisions.places)
    for number in np.unique(numbers).tolist():
        places = np.flatnonzero(numbers == number)
        own = TargetPolicy(np.zeros((1, decisions.num_actions)), 0 * places)
        if number in rules:
            own = _of_rule(rules[number], log, decisions.places[places])
        parts.append((places, own))
    return functions.joined(parts)


def _of_rule(policy: Policy, log: Log, places: States) -> TargetPolicy:
    own, actions = policy.schema.actions, log.schema.actions
    if bool(own.texts) != bool(actions.texts):
        kind = "labels" if own.texts else "continuous: add --continuous-actions"
        raise InputError(f"The log's actions are not of the policy's kind. Its actions are {kind}.")
    rows = LogRows(log, places, policy.restriction)
    if isinstance(policy, TreePolicy):  # One row of probabilities for each action is enough.
        leaves = policy.tree.actions(policy.read(rows))
        return TargetPolicy(*functions.in_log_codes(own.texts, None, actions, leaves))
    index, outputs, *_ = policy.predictions(rows)
    if own.texts:
        return TargetPolicy(*functions.in_log_codes(own.texts, outputs, actions, index))
    if set(own.columns) != set(actions.columns):
        raise InputError(f"The policy acts on {', '.join(own.columns)}. Name those with --action.")
    return TargetPolicy(outputs[:, [*map(own.columns.index, actions.columns)]], index)
