"""Arrays with one row per step, as data frames with the default column names."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac.errors import InputError
from jaxoffpac.logs.predict import combined
from jaxoffpac.logs.reading import limits, names

if TYPE_CHECKING:
    from types import SimpleNamespace

    import pandas as pd
    from gymnasium import Space
    from minari import EpisodeData

# Each array's name in D4RL, and the others that it may have.
VECTORS = {
    "observations": names.OBSERVATION,
    "actions": names.ACTION,
    "rewards": names.REWARD,
    "next_observations": names.NEXT_OBSERVATION,
}
ONE_PER_ROW = {"episodes": "episode", "terminals": "terminated", "timeouts": "truncated"}
ENDS = ("terminated", "truncated", *names.TERMINATED, *names.TRUNCATED, *names.DONE)
MAX_JUMP_SHARE = 0.2


def from_mapping(arrays: Mapping[str, ArrayLike]) -> tuple["pd.DataFrame", list[str]]:
    """The user's arrays under any of their usual names, and what was assumed about them."""
    keys = {role: next((n for n in usual if n in arrays), None) for role, usual in VECTORS.items()}
    if not keys["observations"] and "state" in arrays:
        keys["observations"] = "state"
    if not (keys["observations"] or "actions" in arrays):
        return _plain_columns(arrays), []
    if missing := [role for role in ("observations", "actions", "rewards") if not keys[role]]:
        raise InputError(f"There is no '{missing[0]}' array; found: {', '.join(map(str, arrays))}.")
    keys |= {name: name for name in ONE_PER_ROW if name in arrays}
    found = {role: matrix(key, side_by_side(arrays[key])) for role, key in keys.items() if key}
    steps = len(found["actions"])
    others = {
        str(name): matrix(name, arrays[name])
        for name in arrays
        if name not in keys.values() and _has_one_per_step(arrays, name, steps)
    }
    notes = _find_dropped_timeouts(found, others)
    return d4rl_frame(found, others=others), notes


def d4rl_frame(
    arrays: Mapping[str, np.ndarray],
    discrete: bool | None = None,
    continuous_actions: bool = False,
    others: Mapping[str, np.ndarray] | None = None,
) -> "pd.DataFrame":
    """One row per step. Unless `discrete` says, observations are states if all are whole."""
    import pandas as pd

    found = {name: matrix(name, values) for name, values in arrays.items()}
    observations, steps = found["observations"], len(found["actions"])
    closed = None if "next_observations" in found else _closed_rows({**found, **(others or {})})
    for name, values in found.items():
        if len(values) != steps and (name != "observations" or closed is None):
            raise InputError(f"'{name}' has {len(values):,} rows but 'actions' has {steps:,}.")
        if name in (*ONE_PER_ROW, "rewards") and values.shape[1] != 1:
            raise InputError(f"'{name}' has shape {values.shape}; expected one value per row.")
    if discrete is None:
        discrete = observations.dtype.kind != "f" or bool(
            (observations.round() == observations).all()
        )
    stem = "state" if discrete else "feature"
    columns = {}
    for name, title, numbered in (
        ("episodes", "episode", False),
        ("observations", stem, not discrete),
        ("actions", "action", continuous_actions),
        ("rewards", "reward", False),
        ("next_observations", f"next_{stem}", not discrete),
        ("terminals", "terminated", False),
        ("timeouts", "truncated", False),
    ):
        for place, column in enumerate(found[name].T if name in found else ()):
            if closed is not None and name != "observations":
                column = pd.array(column[closed])
                if name in ("actions", "rewards"):
                    column[np.diff(closed, prepend=-1) == 0] = None
            columns[f"{title}_{place}" if numbered or found[name].shape[1] > 1 else title] = column
    for name, values in (others or {}).items():
        columns.setdefault(name, values[:, 0] if closed is None else values[closed, 0])
    return pd.DataFrame(columns)


def episodes_frame(
    episodes: Iterable["EpisodeData | SimpleNamespace"],
    observation_space: "Space",
    action_space: "Space",
) -> "pd.DataFrame":
    """Episodes with Minari's fields, and so with one observation more than they have steps."""
    parts: dict[str, list[np.ndarray]] = {name: [] for name in (*VECTORS, *ONE_PER_ROW)}
    for episode in episodes:
        observations = matrix("observations", side_by_side(episode.observations))
        steps = len(episode.rewards)
        if len(observations) != steps + 1:
            raise InputError(
                f"Episode {episode.id} has {len(observations)} observations for {steps} steps; "
                f"expected {steps + 1}, with the one after the last action."
            )
        for name, values in (
            ("episodes", np.full(steps, episode.id)),
            ("observations", observations[:-1]),
            ("actions", np.asarray(side_by_side(episode.actions))),
            ("rewards", episode.rewards),
            ("next_observations", observations[1:]),
            ("terminals", episode.terminations),
            ("timeouts", episode.truncations),
        ):
            if len(values) != steps:
                raise InputError(
                    f"Episode {episode.id} has {len(values)} {name} for {steps} steps."
                )
            parts[name].append(np.asarray(values))
    if not parts["rewards"]:
        raise InputError("The dataset has no episodes.")
    arrays = {name: np.concatenate(values) for name, values in parts.items()}
    is_real = [
        any(np.dtype(part.dtype).kind == "f" for part in _parts(space))
        for space in (observation_space, action_space)
    ]
    frame = d4rl_frame(arrays, not is_real[0], is_real[1])
    are_choices = all(hasattr(part, "n") or hasattr(part, "nvec") for part in _parts(action_space))
    if are_choices and "action" not in frame:
        _add_combinations(frame, matrix("actions", arrays["actions"]))
    return frame


def side_by_side(values: Any) -> ArrayLike:
    """The arrays of a Dict or Tuple space, as the columns of one."""
    if isinstance(values, Mapping):
        parts = [side_by_side(values[key]) for key in sorted(values)]
    elif isinstance(values, tuple) and not all(map(np.isscalar, values)):
        parts = [side_by_side(part) for part in values]
    else:
        return values
    matrices = [matrix("observations", part) for part in parts]
    if len({len(part) for part in matrices}) != 1:
        raise InputError("The parts of an observation or action must have one row per step each.")
    return np.hstack(matrices)


def matrix(name: str, values: ArrayLike) -> np.ndarray:
    """`values` with one row per step, and NaN where they are masked."""
    if not (shape := _shape(values)):
        raise InputError(f"'{name}' must be an array with one row per step.")
    limits.check_rows(shape[0], f"'{name}'")
    if len(shape) > 2 or 0 in shape:
        raise InputError(f"'{name}' has shape {shape}; expected (steps,) or (steps, k).")
    if (array := np.asarray(values)).shape != shape:
        raise InputError(f"'{name}' must be a dense array, not {type(values).__name__}.")
    if np.ma.is_masked(values):
        array = np.where(np.ma.getmaskarray(np.ma.asarray(values)), np.array(None), array)
    if array.dtype.kind == "O":
        array = _unboxed(array)
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "backslashreplace")
    return array.astype(array.dtype.newbyteorder("="), copy=False).reshape(len(array), -1)


def _unboxed(array: np.ndarray) -> np.ndarray:
    """Objects that are all bytes, vectors or real numbers, as an array of those."""
    import pandas as pd

    kind = pd.api.types.infer_dtype(array.ravel())
    if kind in ("floating", "mixed-integer-float"):
        return array.astype(float)
    is_stack = len({_shape(row) for row in array}) == 1 and _shape(array.flat[0])
    return (
        np.array(array.tolist()) if is_stack else array.astype(bytes) if kind == "bytes" else array
    )


def _shape(values: ArrayLike) -> tuple[int, ...] | None:
    try:
        return tuple(np.shape(values))
    except (TypeError, ValueError):
        return None


def _has_one_per_step(arrays: Mapping[str, ArrayLike], name: str, steps: int) -> bool:
    try:
        return _shape(arrays[name]) in ((steps,), (steps, 1))
    except ValueError:  # NumPy will not unpickle an archive's objects.
        return False


def _plain_columns(arrays: Mapping[str, ArrayLike]) -> "pd.DataFrame":
    import pandas as pd

    found = {str(name): matrix(name, values) for name, values in arrays.items()}
    if len({len(values) for values in found.values()}) > 1:
        lengths = ", ".join(f"'{name}' {len(values):,}" for name, values in found.items())
        raise InputError(f"The arrays must have as many rows as each other, but have: {lengths}.")
    return pd.DataFrame(
        {
            f"{name}_{place}" if values.shape[1] > 1 else name: column
            for name, values in found.items()
            for place, column in enumerate(values.T)
        }
    )


def _ends(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """The steps at which any of `arrays` ends an episode."""
    ends = np.zeros(len(arrays["actions"]), bool)
    for name, values in arrays.items():
        if len(values) == len(ends) and name in ENDS:
            ends |= values[:, 0] == 1
        elif len(values) == len(ends) and name in ("episode", *names.EPISODE):
            ends[:-1] |= values[1:, 0] != values[:-1, 0]
    ends[-1] = True
    return ends


def _closed_rows(arrays: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Each observation's step, if there is one more after the last step or after each episode."""
    steps, extra = np.arange(len(arrays["actions"])), len(arrays["observations"])
    if (extra := extra - len(steps)) == 1:
        return np.append(steps, steps[-1])
    return steps.repeat(1 + ends) if extra and extra == (ends := _ends(arrays)).sum() else None


def _find_dropped_timeouts(
    found: dict[str, np.ndarray], others: dict[str, np.ndarray]
) -> list[str]:
    """D4RL's `qlearning_dataset` drops the rows that time out, which leaves jumps."""
    now, ahead = found["observations"], found.get("next_observations")
    has_cuts = {*found, *others} & {"episode", "truncated", *names.EPISODE, *names.TRUNCATED}
    if ahead is None or has_cuts or ahead.shape != now.shape or len(now) != len(found["actions"]):
        return []
    if {now.dtype.kind, ahead.dtype.kind} != {"f"} or (now.round() == now).all():
        return []  # Among discrete states, a jump may happen to land where the step did.
    jumps = np.append(~np.isclose(ahead[:-1], now[1:], equal_nan=True).all(1), False)
    jumps &= ~_ends({**found, **others})
    if not 0 < jumps.mean() <= MAX_JUMP_SHARE:
        return []
    found["timeouts"] = jumps
    return [
        f"There are no timeouts, so an episode was taken to be truncated wherever the next "
        f"observation is not the following row's ({jumps.sum():,} times)."
    ]


def _parts(space: "Space") -> list["Space"]:
    if not (inner := getattr(space, "spaces", None)):
        return [space]
    spaces = inner.values() if isinstance(inner, Mapping) else inner
    return [part for each in spaces for part in _parts(each)]


def _add_combinations(frame: "pd.DataFrame", actions: np.ndarray) -> None:
    """Several choices are one discrete action. As a column, it survives any file."""
    import pandas as pd

    distinct, codes = np.unique(actions.astype(int), axis=0, return_inverse=True)
    labels = pd.Index([combined(map(str, choices)) for choices in distinct])
    column = pd.Categorical.from_codes(codes.ravel(), labels)
    frame.insert(list(frame).index("action_0"), "action", pd.Series(column))
