"""Signs in the columns that were not used, or in the flags, that the episodes were misread."""

import re
from collections.abc import Iterator

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.labels import folded
from jaxoffpac.logs.reading import names
from jaxoffpac.logs.reading.episodes import Episodes
from jaxoffpac.logs.reading.roles import Roles, flags_in
from jaxoffpac.logs.reading.table import Table

OF_EPISODE = "(episode|eps?|trajectory|traj|rollout|session|game|trial|run)"
END = re.compile(
    f"(is|has|was)?{OF_EPISODE}?(timelimit)?(done|term|terminal|terminated|termination|trunc|"
    f"truncated|truncation|timeout|timedout|end|ended|over|finished|last|final)s?"
    f"(step|state|row|flag|of{OF_EPISODE})?"
)
START = re.compile(f"(is)?({OF_EPISODE}?(first|start|reset)s?(step|row|flag)?|new{OF_EPISODE})")
NUMBERED = "(s|id|ids|idx|index|no|nr|num|number)?"
EPISODE = re.compile(f"(episode|eps?|trajectory|traj|rollout){NUMBERED}")
OWNER = re.compile(
    "(session|game|trial|run|env|agent|user|customer|client|patient|subject|participant|person|"
    "player|student|account)(id|idx|index|no|nr|num|number)?|who|[psu]?id|identifier"
)
STEP = re.compile(f"(episode|ep|time)?step{NUMBERED}|frameindex")
CLOCK = re.compile(
    "t|(time|timestamp|date|datetime|period|round|turn|stage|visit|wave|day|week|month|year)"
    "(id|idx|index|no|nr|num|number)?"
)
CYCLES = {"day": (7, 28, 29, 30, 31, 365, 366), "week": (52, 53), "month": (12,)}
MIN_REPEATED_ENDS = 5
MIN_TREND_ROWS = 15


def unused_columns(table: Table, roles: Roles, episodes: Episodes) -> Iterator[str]:
    """A warning for each that looks as if it divides or sorts the rows, and disagrees."""
    if episodes.last.all():
        return
    for column in dict.fromkeys(table.unused([*roles.used(), *roles.ignore])):
        try:
            found = _disagreement(table, roles, episodes, column)
        except InputError:  # It holds something else than its name suggests.
            continue
        if found is not None and (rows := found[0]).any():
            yield (
                f"{table.where(column, int(rows.argmax()))}, which does not fit the episodes as "
                f"read (rows like that: {rows.sum():,}). {found[1]} If it means something else, "
                f"add --ignore {column}."
            )


def repeated_ends(
    table: Table, roles: Roles, episodes: Episodes, rewards: np.ndarray, features: np.ndarray | None
) -> Iterator[str]:
    """D4RL's AntMaze flags every step near the goal, while the trajectory goes on."""
    column, ended = roles.terminated or roles.done, episodes.terminated
    again = ended & np.append(False, ended[:-1] & ~episodes.truncated[:-1])
    if not column or roles.episode or roles.independent or again.sum() < MIN_REPEATED_ENDS:
        return
    # Many episodes of one row are common. That they come in runs, far above chance, is not.
    share, entries = again.sum() / ended.sum(), ended & ~again
    if ended.all() or share < max(0.5, 3 * entries.sum() / (table.rows - ended.sum())):
        return
    stretches = np.diff(np.flatnonzero(episodes.truncated), prepend=-1)
    limit_ignores_ends = len(stretches) > 1 and np.ptp(stretches) <= 1
    marks_goal = share > 0.8 and rewards[ended].min() > rewards[~ended].max()
    if limit_ignores_ends or marks_goal or _stay(features, episodes, again, entries):
        yield (
            f"{table.where(column, int(again.argmax()))} right after another end, so "
            f"{again.sum():,} episodes have a single row. The flag seems to mark every step at a "
            "goal, as in D4RL's AntMaze, while the trajectory goes on. To end episodes only where "
            f"they are truncated, add --ignore {column}. If the goal does end them, remove the "
            "rows after each trajectory's first flag."
        )


def _stay(
    features: np.ndarray | None, episodes: Episodes, again: np.ndarray, entries: np.ndarray
) -> bool:
    """Whether the rows that end `again` look like the ends of other episodes, not their starts."""
    starts = np.append(True, episodes.last[:-1]) & ~episodes.last
    if features is None or not starts.any():
        return False
    features = np.nan_to_num(features)
    scale = np.where((spread := features.std(0)) > 0, spread, 1)
    to_starts, to_ends = (
        np.abs((features[rows].mean(0) - features[again].mean(0)) / scale).max()
        for rows in (starts, entries)
    )
    return bool(to_starts > max(1.5, 3 * to_ends))


def _disagreement(
    table: Table, roles: Roles, episodes: Episodes, column: str
) -> tuple[np.ndarray, str] | None:
    """The rows in which a column contradicts the episodes, and what to do about it."""
    name, inside = folded(column), np.append(False, ~episodes.last[:-1])
    if END.fullmatch(name) and (flags := _marks(table, column)) is not None:
        may_end = episodes.last | np.roll(episodes.closing, -1)
        return flags & ~may_end, "If it ends episodes, name it with --terminated or --truncated."
    if roles.independent:
        return None
    if START.fullmatch(name) and (flags := _marks(table, column)) is not None:
        return flags & inside, f"If it starts episodes, call it {names.FIRST[0]}."
    is_identifier = re.search(r"(\b|_)id$|[a-z]I[dD]$", column, re.ASCII) and episodes.unbroken
    if EPISODE.fullmatch(name) or (not roles.episode and (OWNER.fullmatch(name) or is_identifier)):
        codes = table.groups([column], empty_is_label=True)
        changes, distinct = np.diff(codes, prepend=codes[0]) != 0, codes.max() + 1
        # Another identifier may be an item's, unless each value has one run of rows.
        groups_rows = distinct <= table.rows / 2 and (
            OWNER.fullmatch(name) or changes.sum() < distinct
        )
        if groups_rows or (EPISODE.fullmatch(name) and distinct < table.rows):
            return changes & inside, "If it names the episodes, give it with --episode."
    if STEP.fullmatch(name) or (CLOCK.fullmatch(name) and not roles.time):
        advice = "If it orders the rows, name it with --time" + (
            "." if roles.episode else ", and the episodes with --episode."
        )
        return _steps_back(table, episodes, column, inside), advice
    return None


def _marks(table: Table, column: str) -> np.ndarray | None:
    """The flags of a column that has them, even among slips, or as an x among empty cells."""
    if (flags := flags_in(table, column)) is not None:
        return flags
    values, gaps = table.rough_numbers(column), table.gaps(column)
    if np.mean(np.isin(values[~gaps], (0, 1))) >= 0.8:
        return values == 1
    return ~gaps if gaps.mean() >= 0.5 and np.isnan(values).all() else None


def _steps_back(table: Table, episodes: Episodes, column: str, inside: np.ndarray) -> np.ndarray:
    """The rows in which a counter or a date falls within an episode."""
    name, times = folded(column), table.times(column).seconds()
    change = np.diff(times, prepend=times[0])
    back = inside & (change < 0) & ~np.isin(1 - change, CYCLES.get(name, ()))
    is_date = np.isnan(table.take(np.arange(1)).rough_numbers(column)[0]) or name == "timestamp"
    if not back.any() or is_date or (STEP.fullmatch(name) and not name.endswith("s")):
        return back
    # A name such as `t` or `time` may be a treatment or a duration. A clock mostly runs one way,
    # and a counter rises evenly.
    if inside.sum() >= MIN_TREND_ROWS and abs(np.sign(change[inside]).mean()) > 0.7:
        return back
    rises = np.diff(times[np.lexsort((times, episodes.numbers))], prepend=0)[inside]
    sizes, counts = np.unique(rises[rises > 0], return_counts=True)
    in_order = np.mean(change[inside] == sizes[counts.argmax()]) > 0.45
    once_sorted = rises.all() and counts.max() > 0.75 * len(rises)
    return back & (len(np.unique(times)) > 2 and (in_order or once_sorted))
