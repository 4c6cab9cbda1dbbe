"""A log's rewards, which of them are missing, and the sampling weights."""

import numpy as np

from jaxoffpac import checks
from jaxoffpac.logs.reading import cell_checks
from jaxoffpac.logs.reading.layout import Layout
from jaxoffpac.logs.reading.table import Table

IF_BLANK = (
    " If those outcomes were not observed, add --missing-reward at-random, which models them. "
    "Only if such rows are known to have earned 0, add --fill-reward 0: filling takes that value "
    "as the true outcome."
)


def read_rewards(
    table: Table, layout: Layout, final: np.ndarray, assumptions: list[str]
) -> tuple[np.ndarray, np.ndarray, str]:
    """The rewards in the user's sign, which hold a placeholder, and a note on any filling.

    Args:
        final: The rows that terminate an episode.
    """
    column, fill = layout.reward, layout.fill_reward
    if fill is not None:
        checks.numbers("--fill-reward", [fill], (1,))
    may_lack = fill is not None or layout.missing_reward
    rewards = table.numbers(column, np.nan if may_lack else None, if_blank=IF_BLANK)
    missing = np.isnan(rewards)
    if missing.all() and fill is None:
        raise table.fault(column, 0, ", and no other row has a reward.")
    cell_checks.refuse_absurd(table, [column], rewards)
    if not missing.any():
        return rewards, missing, ""
    if fill is not None:
        assumptions.append(
            note := f"Missing rewards ({missing.sum():,}) were filled with {fill:g}."
        )
        return np.where(missing, fill, rewards), np.zeros_like(missing), note
    # An observed value, so that the rewards keep their range and their distinct values.
    placeholder = np.quantile(rewards[~missing], 0.5, method="lower")
    if not final.all() and missing[~final].all():
        assumptions.append(
            f"Only the rows that terminate an episode have a '{column}', so it was taken as the "
            "final outcome, with no reward before it."
        )
        rewards, missing = np.where(final, rewards, 0), missing & final
    return np.where(missing, placeholder, rewards), missing, ""


def read_weights(table: Table, layout: Layout, episodes: np.ndarray) -> np.ndarray | None:
    """Each row's sampling weight as written, which must be its whole episode's."""
    if not (column := layout.weight):
        return None
    weights = table.numbers(column)
    if (negative := weights < 0).any():
        raise table.fault(column, int(negative.argmax()), "; expected a weight of 0 or more.")
    if not weights.any():
        raise table.fault(column, 0, ", and no other row has a weight above 0.")
    cell_checks.refuse_absurd(table, [column], weights)
    changes = (np.diff(episodes) == 0) & ~np.isclose(weights[1:], weights[:-1], atol=0)
    if changes.any():
        row = int(changes.argmax())
        raise table.fault(
            column,
            row + 1,
            f", but the episode's row before it holds '{table.cell(column, row)}'. A sampling "
            "weight must be the same on all of an episode's rows.",
        )
    return weights
