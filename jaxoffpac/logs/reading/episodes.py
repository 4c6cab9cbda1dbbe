"""The order of a log's rows, and where and how its episodes end."""

from typing import NamedTuple

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import renumbered
from jaxoffpac.logs.predict import MISSING_WORDS
from jaxoffpac.logs.reading.roles import Roles, restarts
from jaxoffpac.logs.reading.table import Table


class Episodes(NamedTuple):
    """One entry per row, in episode order."""

    rows: np.ndarray
    """The row of the table."""
    numbers: np.ndarray
    last: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    """As flagged."""
    closing: np.ndarray
    """The rows that have the final state of a truncated episode, and no decision."""
    times: np.ndarray | None
    units: np.ndarray | None
    unbroken: bool
    """Whether the log is one trajectory that no flag ends."""
    assumptions: list[str]
    presumed: np.ndarray | None = None
    """The last rows that were taken as terminated, though no flag or argument says so."""
    endings: str = ""
    """The assumption about how episodes end that bears most on their returns."""


def find_episodes(table: Table, roles: Roles) -> Episodes:
    """Sort and divide the rows."""
    moments = table.times(roles.time) if roles.time else None
    times = None if moments is None else moments.seconds()
    units = _groups(table, [roles.unit]) if roles.unit else None
    if roles.one_step:
        rows, ends = np.arange(table.rows, dtype=np.int32), np.ones(table.rows, bool)
        return Episodes(rows, rows, ends, ends, ~ends, ~ends, times, units, False, [])
    names = np.zeros(table.rows, np.int32)
    if roles.episode:
        names = _groups(table, [name for name in (roles.unit, roles.episode) if name])
    elif units is not None:
        names = renumbered(units) if moments is None else units
    rows = np.lexsort((names,) if moments is None else (moments.ticks, names)).astype(np.int32)
    ordered = table.take(rows)
    last = (np.diff(names[rows], append=-1) != 0) | _before(_first_rows(ordered, roles))
    terminated, truncated, assumptions = _end_flags(ordered, roles)
    endings = assumptions[-1] if assumptions and roles.done and not roles.truncated else ""
    if roles.episode and not roles.independent:
        terminated, truncated = (_on_last_rows(each, last) for each in (terminated, truncated))

    closing = _closing_rows(ordered, roles, last, terminated | truncated)
    closed = _before(closing) & ~last & ~closing
    # A flag may stand on the last decision or on the closing row. From here on it is the latter.
    terminated, truncated = ((f & ~closed) | _after(f & closed) for f in (terminated, truncated))
    truncated |= closing & bool(roles.closing and roles.terminated)
    flagged, last = terminated | truncated, last | closing
    if not (roles.episode or roles.first or roles.step):
        last |= flagged
    elif not roles.independent and (early := flagged & ~last).any():
        raise _early_end(ordered, roles, int(early.argmax()))
    numbers = renumbered(np.cumsum(last, dtype=np.int32) - last)

    unbroken = bool(numbers[-1] == 0 and not flagged.any() and roles.last_row != "terminated")
    presumed = np.zeros(table.rows, bool)
    before_horizon = _steps(numbers) - closing + 1 < roles.horizon if roles.horizon else True
    if unbroken:
        endings = (
            "No episode ends in this log, so it was taken as one trajectory that never terminates. "
            "If each row is a decision of its own, add --one-step; if a column names the "
            "episodes, give it with --episode."
        )
        assumptions.append(endings)
    elif (unflagged := last & ~flagged & before_horizon).any():
        ending = roles.last_row or ("truncated" if roles.terminated or roles.done else "terminated")
        other = "truncated" if ending == "terminated" else "terminated"
        terminated |= unflagged & (ending == "terminated")
        presumed = unflagged & (ending == "terminated" and not roles.last_row)
        endings = (
            f"Episodes without an end flag ({unflagged.sum():,}) were taken as {ending} at their "
            f"last row. --last-row {other} changes that."
        )
        assumptions.append(endings)

    kept = slice(None)
    if closing.any():
        assumptions.append(_closing_note(roles, int(closing.sum())))
        # Nothing follows a termination, so its final state is not needed.
        stateless = np.logical_and.reduce([ordered.among(n) for n in roles.state + roles.features])
        needless = closing & (terminated | stateless | ~_after(closed))
        moved = closed & _before(needless)
        last, terminated, truncated, presumed = (
            f | (moved & _before(f)) for f in (last, terminated, truncated, presumed)
        )
        kept = ~needless
    rows = rows[kept]
    times, units = (None if values is None else values[rows] for values in (times, units))
    marks = numbers[kept], last[kept], terminated[kept], truncated[kept], closing[kept]
    return Episodes(rows, *marks, times, units, unbroken, assumptions, presumed[kept], endings)


def within_horizon(episodes: Episodes, roles: Roles) -> Episodes:
    """The first `roles.horizon` decisions of each episode, the last of which terminates it."""
    if (horizon := roles.horizon) is None:
        return episodes
    if episodes.unbroken or roles.starts is not None or roles.start_states:
        raise InputError(
            "--horizon counts from the first row of each episode. Name the episodes with "
            "--episode, and give no start states."
        )
    steps = _steps(episodes.numbers)
    if (longest := steps[~episodes.closing].max() + 1) < horizon:
        raise InputError(
            f"horizon is {horizon:,}, but no episode has more decisions than {longest:,}."
        )
    final, kept = (steps == horizon - 1) & ~episodes.closing, steps < horizon
    note = (
        f"Returns are of the first {horizon:,} decisions of each episode, so {np.sum(~kept):,} "
        "later rows were not used."
    )
    ended = episodes._replace(
        last=episodes.last | final,
        terminated=episodes.terminated | final,
        truncated=episodes.truncated & ~final,
        assumptions=[*episodes.assumptions, note],
        endings=f"{note} {episodes.endings}".rstrip(),
    )
    return Episodes(*(each[kept] if isinstance(each, np.ndarray) else each for each in ended))  # pyright: ignore


def _steps(numbers: np.ndarray) -> np.ndarray:
    """Each row's place in its episode, from 0."""
    return np.arange(len(numbers)) - np.searchsorted(numbers, numbers)


def _groups(table: Table, columns: list[str]) -> np.ndarray:
    codes = table.groups(columns)
    table.check_filled(columns, codes)
    return codes


def _flags(table: Table, column: str | None) -> np.ndarray:
    return table.flags(column) if column else np.zeros(table.rows, bool)


def _on_last_rows(flags: np.ndarray, last: np.ndarray) -> np.ndarray:
    """A column that is the same on all of each episode's rows says how the episode ends."""
    is_per_episode = (flags == _before(flags))[~last].all() and not flags.all()
    return flags & last if is_per_episode else flags


def _before(marked: np.ndarray) -> np.ndarray:
    return np.append(marked[1:], False)


def _after(marked: np.ndarray) -> np.ndarray:
    return np.append(False, marked[:-1])


def _first_rows(table: Table, roles: Roles) -> np.ndarray:
    counted = restarts(table, roles.step) if roles.step else None
    return _flags(table, roles.first) if counted is None else counted


def _end_flags(table: Table, roles: Roles) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Which rows are terminated and truncated, and what was assumed to tell."""
    terminated, truncated = _flags(table, roles.terminated), _flags(table, roles.truncated)
    notes = []
    if roles.step:
        notes.append(
            f"An episode was taken to start wherever '{roles.step}' starts again. "
            f"--ignore {roles.step} changes that."
        )
    if roles.done:
        done = table.flags(roles.done)
        covers_cuts = done[truncated].all()
        terminated = done & ~truncated if covers_cuts else done
        if not roles.truncated:
            notes.append(
                f"Column '{roles.done}' was taken to flag terminations. If it also flags time "
                "limits, name a column for those with --truncated."
            )
    return terminated, truncated, notes


def _closing_rows(table: Table, roles: Roles, last: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """The rows that end an episode with a state, and have neither action nor reward."""
    if roles.closing:
        return table.flags(roles.closing)
    bare = table.gaps(roles.reward)
    for column in roles.action:
        bare = bare & table.among(column, MISSING_WORDS) if bare.any() else bare
    follows_decision = _after(~bare & ~last)
    if roles.episode or roles.first or roles.step:
        return bare & follows_decision & last
    # Where nothing else ends episodes, such rows do, provided that the last one has one too.
    ends = (last | flagged | _after(flagged)) if flagged.any() else bare[-1]
    return bare & follows_decision & ends


def _closing_note(roles: Roles, count: int) -> str:
    if not roles.closing:
        return f"Rows with neither action nor reward ({count:,}) gave their episodes' final states."
    return (
        f"As in RLDS, the rows flagged '{roles.closing}' ({count:,}) gave their episodes' final "
        "states, and their actions and rewards were not read. If they are decisions, add "
        f"--{'truncated' if roles.terminated else 'terminated'} {roles.closing}."
    )


def _early_end(table: Table, roles: Roles, row: int) -> Exception:
    flags = (roles.terminated, roles.done, roles.truncated)
    column = next(name for name in flags if name and table.flags(name)[row])
    episode = f"episode '{table.cell(roles.episode, row)}'" if roles.episode else "its episode"
    return table.fault(
        column,
        row,
        f", but {episode} has more rows after it. If the rows are not in order, name a column to "
        f"sort them by with --time. If this flag ends nothing, add --ignore {column}.",
    )
