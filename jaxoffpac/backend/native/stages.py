"""A loop's step, split into what can be worked out beforehand and what waits for the carry."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxoffpac.backend.native.programs import Operation, Program, Value

SMALL = 8

Arrays = Sequence[Array]


class Stages(NamedTuple):
    whole: Program
    """From one run's `settings`, its `carry` and one step's `ticks` to the next carry."""
    settings: list[Value]
    carry: list[Value]
    ticks: list[Value]

    @classmethod
    def of(cls, program: Program, *arguments: Arrays) -> Self:
        inputs = iter(program.inputs)
        return cls(program, *([next(inputs) for _ in group] for group in arguments))

    @property
    def per_run(self) -> set[Value]:
        """The values that differ among runs."""
        return self.whole.downstream([*self.settings, *self.carry])

    @property
    def per_step(self) -> set[Value]:
        """Those that depend on the step's number."""
        return self.whole.downstream(self.ticks)

    def split(self, ahead: Callable[[Value], bool]) -> tuple[Program, list[Value]]:
        """The loop's body and the values that it is handed. `ahead` picks among the `per_step`."""
        late = (value for value in self.per_step - set(self.ticks) if not ahead(value))
        inside = self.whole.downstream([*self.carry, *late])
        needed, kept = set(self.whole.outputs), []
        for operation in reversed(self.whole.operations):
            wanted = not needed.isdisjoint(operation.outputs)
            if wanted and (not inside.isdisjoint(operation.outputs) or _widens(operation)):
                inside.update(operation.outputs)
                needed.update(operation.inputs)
                kept.append(operation)
        body = self.whole._replace(operations=kept[::-1])
        return body, [x for x in body.reads() if x not in inside and (x.literal is None or x.shape)]

    def beforehand(
        self, values: list[Value], settings: Arrays, ticks: Arrays
    ) -> dict[Value, Array]:
        """Each value, with a first axis of runs if it is `per_run`, then of steps if `per_step`."""
        per_run, per_step, found = self.per_run, self.per_step, {}
        for own, ticking in (False, False), (False, True), (True, False), (True, True):
            group = [x for x in values if (x in per_run, x in per_step) == (own, ticking)]
            function = functools.partial(self._run, self.whole.giving(group))
            if ticking and group:
                function = jax.vmap(function, (None, 0))
            if own and group:
                function = jax.vmap(function, (0, None))
            found |= zip(group, function(settings, ticks), strict=True)
        return found

    def _run(self, program: Program, settings: Arrays, ticks: Arrays) -> list[Array]:
        given = dict(zip([*self.settings, *self.ticks], [*settings, *ticks], strict=True))
        return list(map(jnp.asarray, program.run(given)))


def _widens(operation: Operation) -> bool:
    """Whether it makes a large array of little, which costs nothing where it is read."""
    largest = max([SMALL, *(value.size for value in operation.inputs)])
    return operation.name in ("broadcast_in_dim", "iota") and operation.outputs[0].size > largest
