"""A rule for each stage of a trial as one policy, over rows that each hold one person."""

import dataclasses
import textwrap
from typing import TYPE_CHECKING

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.labels import MISSING_WORDS
from jaxoffpac.logs.data.log import States
from jaxoffpac.logs.policies.policy import Architecture, Observations, Policy
from jaxoffpac.logs.policies.portable.arithmetic import due_stages
from jaxoffpac.logs.policies.sql import next_decision
from jaxoffpac.logs.policies.wording import INDENT, stage_title
from jaxoffpac.logs.reading.table import Table

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class StagedPolicy(Policy):
    """It gives each person's next action: that after the last one which their row holds."""

    rules: tuple[Policy, ...] = dataclasses.field(repr=False)
    headers: tuple[str, ...] = dataclasses.field(repr=False)
    """The action columns, as the source spells them."""

    def __post_init__(self) -> None:
        if not len(self.rules) == len(self.headers) == len(self.schema.stages):
            raise ValueError("It needs a rule for each stage.")

    @property
    def stages(self) -> dict[str, Policy]:
        """Each stage's own policy, by its action's column."""
        names = (stage.action for stage in self.schema.stages)
        rules = (dataclasses.replace(rule, learned_from=self.learned_from) for rule in self.rules)
        return dict(zip(names, rules, strict=True))

    def probs(self, states: States, allowed: np.ndarray | None = None) -> np.ndarray:
        raise InputError("Each stage codes its states in its own way: use act, or one of stages.")

    def probs_in(self, table: Table) -> np.ndarray:
        due, probs = self._due(table), np.empty((table.rows, len(self.schema.actions)))
        for number in np.unique(due):
            probs[due == number] = self.rules[number].probs_in(table.take(due == number))
        return probs

    def parameters(self) -> tuple[Architecture, dict[str, np.ndarray]]:
        arrays = {
            f"stage_{number}/{name}": array
            for number, rule in enumerate(self.rules, 1)
            for name, array in rule.parameters()[1].items()
        }
        rules = [rule.details() for rule in self.rules]
        return {"kind": "stages", "rules": rules, "headers": list(self.headers)}, arrays

    def texts(self) -> dict[str, str]:
        queries = [rule.texts().get("policy.sql", "").rstrip() for rule in self.rules]
        if not all(queries):
            return {}
        each = {f"stage-{number}.sql": f"{sql}\n" for number, sql in enumerate(queries, 1)}
        joint = next_decision(queries, self.headers[:-1])
        return {"rules.txt": f"{self}\n", "policy.sql": f"{joint}\n", **each}

    def __str__(self) -> str:
        return "\n".join(
            f"{stage_title(self.schema, number)}:\n{textwrap.indent(str(rule), INDENT)}"
            for number, rule in enumerate(self.rules)
        )

    def _probs(self, given: Observations) -> tuple[np.ndarray, bool]:
        table, single = self._table(given)
        return self.probs_in(table), single

    def _predictions(self, table: Table) -> "pd.DataFrame":
        """With a column `stage`: each up to the next, unless the rows name theirs."""
        import pandas as pd

        due, is_stated, frames = self._due(table), self.schema.features[0] in table, []
        for number, rule in enumerate(self.rules):
            if (rows := due == number if is_stated else due >= number).any():
                frames.append(frame := rule.predict(table.take(rows)))
                frame["row"] = table.positions[rows].repeat(len(self.schema.actions))
                frame.insert(1, "stage", number + 1)
        unseen = max(frame.attrs["unseen_rows"] for frame in frames)
        frame = pd.concat(frames).sort_values(["row", "stage"], kind="stable", ignore_index=True)
        frame.attrs["unseen_rows"] = unseen
        return frame

    def _due(self, table: Table) -> np.ndarray:
        """(N,): each row's stage, from 0."""
        if (name := self.schema.features[0]) in table:
            numbers = table.numbers(name) - 1
            if (wrong := ~np.isin(numbers, range(len(self.rules)))).any():
                complaint = f"; expected a stage's number, from 1 to {len(self.rules)}."
                raise table.fault(name, int(wrong.argmax()), complaint)
            return numbers.astype(int)
        recorded = np.zeros((table.rows, len(self.rules) - 1), bool)
        for action, flags in zip(self.stages, recorded.T, strict=False):
            flags[:] = action in table and ~table.among(action, MISSING_WORDS)
        return due_stages(recorded)
