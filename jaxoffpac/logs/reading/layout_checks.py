"""Signs in the columns that were not used, or in the flags, that the log was misread."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.predict import folded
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
LEAVING = re.compile(
    "(is|has|was)?(dropout|droppedout|dropped|cens|censor|censored|censoring|withdrew|withdrawn|"
    "withdrawal|attrition|attrited|ltfu|lost|losttofollowup|left|leaver|discontinued)s?"
    "(flag|early|study|ind)?"
)
SAMPLING_WEIGHT = re.compile(
    "((sample|sampling|samp|survey|svy|design|final|post?strat(ification)?|p|f)(weight|wgt|wght|wt)"
    "s?)|weights"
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


def unused_weights(table: Table, weight: str | None, used: Sequence[str]) -> Iterator[str]:
    """A warning for each unused column that is named like sampling weights, and varies."""
    for column in () if weight else dict.fromkeys(table.unused(used)):
        if SAMPLING_WEIGHT.fullmatch(folded(column)):
            values = table.rough_numbers(column)
            if np.fmax.reduce(values) > np.fmin.reduce(values) >= 0:
                yield (
                    f"Column '{column}' looks like sampling weights, but was not used, so the "
                    f"figures are the sample's and not the population's. Add --weight {column}, "
                    f"or else --ignore {column}."
                )


def unmarked_leavers(
    table: Table, roles: Roles, episodes: Episodes, rewards: np.ndarray
) -> Iterator[str]:
    """A warning for each unused flag that marks people who left, and were read as finishing.

    Its name says so, or it marks just the episodes that stop short of the only outcome.
    """
    if episodes.presumed is None or not episodes.presumed.any() or episodes.last.all():
        return
    numbers, lengths = episodes.numbers, np.bincount(episodes.numbers)
    presumed, short = np.bincount(numbers, episodes.presumed) > 0, lengths < lengths.max()
    earning = np.bincount(numbers[~episodes.closing], rewards != 0, len(lengths)) > 0
    lacks_outcome = short.any() and not earning[short].any() and earning[~short].all()
    for column in dict.fromkeys(table.unused([*roles.used(), *roles.ignore])):
        is_named = LEAVING.fullmatch(folded(column))
        if not (is_named or lacks_outcome) or (flags := _marks(table, column)) is None:
            continue
        marked = np.bincount(numbers, flags & episodes.last) > 0
        if (left := marked & presumed).any() and (is_named or (marked == short).all()):
            yield (
                f"{table.where(column, int((left[numbers] & episodes.last).argmax()))}, which "
                f"seems to mark someone who left. Such episodes ({left.sum():,}) were read as "
                f"finished, with nothing more to earn. If they were cut short, add --truncated "
                f"{column}. If leaving does end their rewards, add --ignore {column}."
            )


def repeated_outcomes(
    table: Table, roles: Roles, numbers: np.ndarray, rewards: np.ndarray, missing: np.ndarray
) -> Iterator[str]:
    """A warning if rewards differ between episodes, and never within one."""
    inside = (np.diff(numbers) == 0) & ~missing[1:] & ~missing[:-1]
    repeats = rewards[1:][inside]
    if (repeats != rewards[:-1][inside]).any() or len(np.unique(repeats)) < 2:
        return
    shown = inside & (rewards[1:] != 0)
    if len(np.unique(numbers[1:][shown])) >= MIN_REPEATED_ENDS:
        yield (
            f"{table.where(roles.reward, int(shown.argmax()) + 1)}, as does the row before it, and "
            "no episode's reward ever changes. Rewards are added up, so a final outcome that is "
            "repeated on each row counts once for each. Keep it on the last row, with 0 on the "
            "others."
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
