"""The role of each column: as the user named it, or else by its default or usual name."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.predict import folded
from jaxoffpac.logs.reading import names
from jaxoffpac.logs.reading.layout import Layout
from jaxoffpac.logs.reading.table import Table

ROLES = (
    *("unit", "episode", "time", "state", "features", "action", "propensity", "reward"),
    *("next_state", "next_features", "terminated", "truncated", "done", "closing", "first", "step"),
    "weight",
)
Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Roles(Layout):
    """A layout with every column in use, and the roles that only a column's name can give."""

    done: str | None = None
    """Flags the end of an episode: a termination, unless `truncated` is set with it."""
    closing: str | None = None
    """Flags a row that has an episode's final state and no decision."""
    first: str | None = None
    """Flags an episode's first row."""
    step: str | None = None
    """Counts the rows of each episode."""

    def columns(self) -> dict[str, Names]:
        """The columns in use, by role."""
        named = {role: getattr(self, role) for role in ROLES}
        return {role: tuple(np.atleast_1d(used).tolist()) for role, used in named.items() if used}

    def used(self) -> list[str]:
        return [name for used in self.columns().values() for name in used]

    @property
    def independent(self) -> bool:
        """Whether the rows are transitions in any order, whose start states are given."""
        has_starts = self.starts is not None or bool(self.start_states)
        return has_starts and bool(self.next_state or self.next_features)


class _Finder:
    """Finds columns by name. A name other than the default yields to any role already given."""

    def __init__(self, table: Table, roles: Roles) -> None:
        self.table = table
        self.ignored = {table.place(name) for name in roles.ignore}
        self.taken = self.ignored | {table.place(name) for name in roles.used()}

    def default(self, name: str) -> str | None:
        return name if name in self.table and self.table.place(name) not in self.ignored else None

    def usual(self, names: Iterable[str], fits: Callable[[str], bool] = bool) -> str | None:
        free = (n for n in names if n in self.table and self.table.place(n) not in self.taken)
        return next(filter(fits, free), None)

    def flag(self, names: Iterable[str]) -> str | None:
        return self.usual(names, lambda name: flags_in(self.table, name) is not None)

    def numbered(self, stem: str, start: int = 0) -> Names:
        numbered = (f"{stem}_{number}" for number in itertools.count(start))
        return tuple(itertools.takewhile(self.default, numbered))

    def vector(self, stems: Iterable[str]) -> Names:
        """The first of `stems` that names a column, or columns numbered from 0 or 1."""
        for stem in stems:
            found = self.spread([stem]) if stem in self.table else ()
            found = found or self.numbered(stem) or self.numbered(stem, 1)
            if found and all(self.usual([name]) for name in found):
                return found
        return ()

    def spread(self, columns: Iterable[str]) -> Names:
        return tuple(name for each in columns for name in self.table.entries(each) or (each,))


def find_roles(table: Table, layout: Layout) -> Roles:
    """All but the usual names for the episodes' columns, which `with_usual_episodes` adds."""
    table.require(layout.ignore)
    roles = Roles(**vars(layout))
    find = _Finder(table, roles)
    roles = dataclasses.replace(
        roles,
        reward=(roles.reward == "reward" and "reward" not in table and find.usual(names.REWARD))
        or roles.reward,
        episode=roles.episode or find.default("episode"),
        terminated=roles.terminated or find.default("terminated"),
        truncated=roles.truncated or find.default("truncated"),
    )
    roles = _with_actions(find, _with_states(find, roles))
    if roles.one_step:
        unit = roles.unit or roles.episode or find.usual(names.EPISODE)
        unused = {"episode": None, "terminated": None, "truncated": None}
        roles = dataclasses.replace(roles, unit=unit, next_state=(), next_features=(), **unused)
    for role, now, after in (
        ("state", roles.state, roles.next_state),
        ("features", roles.features, roles.next_features),
    ):
        if after and len(after) != len(now):
            raise InputError(
                f"--{role} names {len(now)} columns but --next-{role} names {len(after)}."
            )
    for role, used in roles.columns().items():
        hint = f" Name the right one with --{role.replace('_', '-')}."
        if role == "state" and not layout.state:
            hint += " Give measurements with --features; a --one-step log needs neither."
        table.require(used, hint)
    _refuse_outcomes_as_state(table, roles)
    return roles


def with_usual_episodes(table: Table, roles: Roles) -> Roles:
    """`roles`, with what other tools' names say about the episodes where it says nothing."""
    if roles.one_step:
        return roles
    find = _Finder(table, roles)
    episode = roles.episode or find.usual(names.EPISODE)
    first = None if episode else find.flag(names.FIRST)
    roles = dataclasses.replace(roles, episode=episode, first=first)
    is_rlds = find.flag(["is_last"]) and find.flag(["is_terminal", "is_first"])
    if is_rlds and not (roles.terminated or roles.truncated):
        return dataclasses.replace(roles, closing="is_last", terminated=find.flag(["is_terminal"]))
    terminated = roles.terminated or find.flag(names.TERMINATED)
    truncated = roles.truncated or find.flag(names.TRUNCATED)
    done, step = find.flag(names.DONE), None
    if terminated:  # Termination wins, so what remains of `done` are the cuts.
        truncated, done = truncated or done, None
    if not (episode or first or roles.unit or roles.time or roles.independent):
        step = find.usual(names.STEP, lambda name: restarts(table, name) is not None)
    return dataclasses.replace(
        roles, terminated=terminated, truncated=truncated, done=done, step=step
    )


def flags_in(table: Table, column: str) -> np.ndarray | None:
    """The column's flags, if it holds flags."""
    try:
        return table.flags(column)
    except InputError:
        return None


def restarts(table: Table, column: str) -> np.ndarray | None:
    """The rows at which the column starts to count anew, if it does nothing else."""
    steps = table.rough_numbers(column)
    anew = steps == steps[0]
    counts = steps[0] in (0, 1) and (anew[1:] | (np.diff(steps) == 1)).all()
    return anew if counts and anew[1:].any() and not anew.all() else None


def _refuse_outcomes_as_state(table: Table, roles: Roles) -> None:
    later = {table.place(name): "the action" for name in roles.action}
    later[table.place(roles.reward)] = "the reward"
    for role in "state", "features":
        for name in getattr(roles, role):
            if what := later.get(table.place(name)):
                raise InputError(
                    f"Column '{name}' is {what}, so it cannot also be in --{role}, which must be "
                    "known before the decision. Leave it out. For an earlier step's value, add a "
                    "column that holds it."
                )


def _with_states(find: _Finder, roles: Roles) -> Roles:
    table = find.table
    features = find.spread(roles.features) or find.numbered("feature")
    state = roles.state or (("state",) if find.default("state") else find.numbered("state"))
    if not roles.state and (set(state) <= set(features) or "state" in roles.features):
        state = ()
    observed = () if state or features else find.vector(names.OBSERVATION)
    if not roles.state and not features and _has_fractions(table, table.entries("state")):
        observed = table.entries("state")
    if observed:
        state, features = ((), observed) if _has_fractions(table, observed) else (observed, ())
    elif not (state or features or roles.one_step):
        state = ("state",)

    def following(now: Names) -> Names:
        nexts = tuple(f"next_{name}" for name in now)
        if any(map(find.default, nexts)):
            return nexts
        if now == state and len(now) == 1 and find.default("next_state") and "state" not in table:
            return ("next_state",)
        stem = folded(now[0]).rstrip("01") if now else ""
        if stem not in ("state", *names.OBSERVATION):
            return ()
        usual = find.vector(name for name in names.NEXT_OBSERVATION if stem[:3] in name)
        return usual if len(usual) == len(now) else ()

    return dataclasses.replace(
        roles,
        state=state,
        features=features,
        next_state=roles.next_state or following(state),
        next_features=find.spread(roles.next_features) or following(features),
    )


def _with_actions(find: _Finder, roles: Roles) -> Roles:
    """Several columns are quantities, unless they are switches or words."""
    table, continuous = find.table, roles.continuous_actions
    action = roles.action or (("action",) if find.default("action") else ())
    entries, numbered = find.spread(action), () if roles.action else find.numbered("action")
    if entries != action:
        action = entries if continuous or _has_fractions(table, entries) else action
    elif numbered and (not action or (continuous and _has_words(table, action))):
        action = numbered
    action = action or find.vector(names.ACTION) or ("action",)
    if continuous or not all(name in table for name in action):
        return dataclasses.replace(roles, action=action)
    if len(action) > 1 or action == numbered:
        continuous = not (_has_words(table, action) or _are_switches(table, action))
    elif set(action).isdisjoint(roles.action + names.ACTION):  # A vector of one entry.
        continuous = _has_fractions(table, action)
    return dataclasses.replace(roles, action=action, continuous_actions=continuous)


def _has_fractions(table: Table, columns: Names) -> bool:
    with np.errstate(invalid="ignore"):
        return any((table.rough_numbers(name) % 1 > 0).any() for name in columns)


def _has_words(table: Table, columns: Names) -> bool:
    """Whether one of `columns` has more words than numbers."""
    filled = ((name, ~table.gaps(name)) for name in columns)
    return any(np.isnan(table.rough_numbers(n)[rows]).sum() > rows.sum() / 2 for n, rows in filled)


def _are_switches(table: Table, columns: Names) -> bool:
    decided = ~table.gaps(columns[0])
    table = table.take(decided) if decided.any() else table
    return all(table.is_integer(name) and flags_in(table, name) is not None for name in columns)
