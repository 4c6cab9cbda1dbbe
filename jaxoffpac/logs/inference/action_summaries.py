"""What a policy and the log do on some rows, as numbers and in words."""

import dataclasses
from typing import Protocol

import numpy as np

from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.data.target import TargetPolicy
from jaxoffpac.logs.data.thresholds import FEW_ACTIONS
from jaxoffpac.logs.policies.wording import listing

MOST_NAMED = 3
NEARLY_ALL, WORTH_NAMING = 0.995, 0.05
UNLOGGED = "(not in the log)"


class ActionSummary(Protocol):
    def targets(self, rows: np.ndarray) -> np.ndarray:
        """(n, k): the policy's choices, as numbers of like size."""
        ...

    def summaries(self, rows: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
        """Of the policy and of the log: the main actions' shares, or each dimension's mean."""
        ...

    def words(self, summary: dict[str, float]) -> str: ...

    def logged_words(self, summary: dict[str, float]) -> str: ...

    def in_one_sentence(self) -> str | None:
        """If the policy acts alike everywhere."""
        ...


def action_summary(log: Log, target: TargetPolicy) -> ActionSummary:
    index = target.index[: len(log)]
    if not log.schema.actions.texts:
        return Quantities(log.schema.actions.columns, target.table[index], log.actions)
    table = np.column_stack([target.table, target.behaviour_share])
    names = [*(text for (text,) in log.schema.actions.texts), UNLOGGED]
    column = ", ".join(log.reading["columns"].get("action", log.schema.actions.columns))
    return Labelled(column, names, table, index, log.actions)


@dataclasses.dataclass(frozen=True)
class Labelled:
    column: str
    names: list[str]
    table: np.ndarray
    index: np.ndarray
    logged: np.ndarray

    def targets(self, rows: np.ndarray) -> np.ndarray:
        commonest = np.argsort(-self.shares(rows)[0], kind="stable")[:FEW_ACTIONS]
        return self.table[:, commonest][self.index[rows]]

    def shares(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        policy = np.bincount(self.index[rows], minlength=len(self.table)) @ self.table
        logged = np.bincount(self.logged[rows], minlength=len(self.names))
        return policy / len(rows), logged / len(rows)

    def summaries(self, rows: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
        policy, logged = self.shares(rows)
        first, *others = np.argsort(-policy, kind="stable")[:MOST_NAMED]
        main = [first, *(action for action in others if policy[action] >= WORTH_NAMING)]
        after, before = ({self.names[a]: float(each[a]) for a in main} for each in (policy, logged))
        return after, before

    def words(self, summary: dict[str, float]) -> str:
        shares = (
            f"{name} ({share:.0%})" if share < NEARLY_ALL else name
            for name, share in summary.items()
        )
        others = ["others"] * (sum(summary.values()) < 1 - WORTH_NAMING)
        return f"{self.column} = {listing([*shares, *others], 'or')}"

    def logged_words(self, summary: dict[str, float]) -> str:
        return listing([f"{name} in {share:.0%}" for name, share in summary.items()])

    def in_one_sentence(self) -> str | None:
        used = self.table[np.bincount(self.index, minlength=len(self.table)) > 0]
        words = self.words(self.summaries(np.arange(len(self.index)))[0])
        if used.min(0).max() >= NEARLY_ALL:
            return f"The policy is one action for all: {words}."
        if np.ptp(used, axis=0).max() <= 2 * (1 - NEARLY_ALL):
            return f"The policy draws with the same chances for all: {words}."
        return None


@dataclasses.dataclass(frozen=True)
class Quantities:
    columns: tuple[str, ...]
    chosen: np.ndarray
    logged: np.ndarray

    def targets(self, rows: np.ndarray) -> np.ndarray:
        return (self.chosen[rows] / (self.logged.std(0) + 1e-300))[:, :FEW_ACTIONS]

    def summaries(self, rows: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
        policy, logged = (
            dict(zip(self.columns, each[rows].mean(0).tolist(), strict=True))
            for each in (self.chosen, self.logged)
        )
        return policy, logged

    def words(self, summary: dict[str, float]) -> str:
        return listing([f"{name} averages {mean:z.3g}" for name, mean in summary.items()])

    logged_words = words

    def in_one_sentence(self) -> str | None:
        if np.ptp(self.chosen, axis=0).any():
            return None
        pairs = zip(self.columns, self.chosen[0], strict=True)
        return f"The policy is one action for all: {listing([f'{n} = {x:zg}' for n, x in pairs])}."
