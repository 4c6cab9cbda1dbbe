"""The `Critic`s that are off, given, or a table or linear features with a solver."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxoffpac.algorithms.dr_offpac import solvers
from jaxoffpac.algorithms.dr_offpac.equations import Equation
from jaxoffpac.algorithms.dr_offpac.parts import Critic, Scene, Source, T
from jaxoffpac.algorithms.dr_offpac.settings import Given, Settings
from jaxoffpac.algorithms.dr_offpac.solvers import Iterate
from jaxoffpac.backend.linalg import project
from jaxoffpac.errors import InputError
from jaxoffpac.models.pair_models import Linear, Table

STEPS = {"td": 0.2, "lstd": 0.02, "gtd": 0.03, "adam": 0.002, "online adam": 0.001}
STEPS |= {"slow adam": STEPS["online adam"], "differential adam": 0.003}
# A correction's own noise goes straight into the gradient, so one on shared features learns slowly.
CORRECTION_SLOWDOWN = 0.1
TD_FLOW_SLOWDOWN = 0.25
# The step by which all of a Q table follows the mean TD error, as a share of beta.
LEVEL_SHARE = 0.1
# lstd keeps and solves a k by k system at every step.
MAX_AUTO_LSTD_FEATURES = 64
MAX_LSTD_FEATURES = 4_096
# Only the log form's speed depends on this floor, not its fixed point.
MIN_DENSITY = 0.25


def step_size(settings: Settings, role: str, solver: str, flow: bool) -> float:
    """beta: the role's own, or else what follows from `critic_step`."""
    if role != "q" and (own := getattr(settings, f"{role}_step")) is not None:
        return own
    step = STEPS[solver] if settings.critic_step is None else settings.critic_step
    if solver == "slow adam":
        return step * CORRECTION_SLOWDOWN
    return step * TD_FLOW_SLOWDOWN if flow and solver == "td" else step


class Off(struct.PyTreeNode):
    """A critic that is zero, and costs nothing."""

    def init(self, key: Array, source: Source) -> None:
        return None

    def read(self, fit: None, scene: Scene) -> Array | None:
        return None

    def update(self, fit: T, equation: Equation, scene: Scene) -> T:
        return fit


class Fixed(Off):
    given: Given

    def read(self, fit: None, scene: Scene) -> Array:
        table, shape = jnp.asarray(self.given.function(scene.params)), scene.batch.probs.shape
        if table.ndim > 2 and table.shape[:2] == shape and scene.settings.mode == "forward":
            return table
        try:
            return jnp.broadcast_to(table, shape)
        except ValueError as error:
            raise InputError(f"A Given returns the shape {table.shape}, not {shape}.") from error


class LinearCritic(struct.PyTreeNode):
    model: Table | Linear
    role: str = struct.field(pytree_node=False)
    solver: str = struct.field(pytree_node=False)
    nested: bool = struct.field(pytree_node=False, default=False)
    """Whether it is one of a pair in which the correction's features add nothing."""

    def init(self, key: Array, source: Source) -> Iterate:
        # The constants that solve the two equations on average, and no corrections.
        levels = {"q": source.objective.level(source), "ratio": 1.0}
        return solvers.start(self.solver, self.model.constant(levels.get(self.role, 0.0)))

    def read(self, fit: Iterate, scene: Scene) -> Array:
        return self.model.apply(fit.params)

    def update(self, fit: Iterate, equation: Equation, scene: Scene) -> Iterate:
        step = step_size(scene.settings, self.role, self.solver, equation.flow)
        fit = self._solve(fit, equation, step, scene.source)
        return fit._replace(params=self.confined(fit.params, scene))

    def moved(self, fit: Iterate, table: Array) -> Iterate:
        """`fit`, with as much of `table` added as the features can represent."""
        return solvers.shift(fit, self.model.fit(table))

    def confined(self, params: Array, scene: Scene) -> Array:
        """`params`, projected onto this critic's ball if the settings give it one."""
        if not scene.settings.project:
            return params
        return project(params, scene.settings.radius * self.longest(scene.source, scene.settings))

    def longest(self, source: Source, settings: Settings) -> Array:
        """The largest norm that the true critic's parameters can have."""
        return getattr(source.bounds(settings.mode == "forward"), self.role) * self.model.stretch()

    def _solve(self, fit: Iterate, equation: Equation, step: float, source: Source) -> Iterate:
        def error(params: Array) -> Array:
            plain = self.model.correlate(equation.residual(self.model.apply(params)))
            if equation.density is None or self.solver == "lstd":
                return plain
            return self.model.rewhiten(plain, jnp.maximum(equation.density, MIN_DENSITY))

        return solvers.SOLVERS[self.solver](fit, error, step)


class TableCritic(LinearCritic):
    """Under `td`, a fit's `trace` may hold a level that all of the table shares."""

    def read(self, fit: Iterate, scene: Scene | None = None) -> Array:
        table = self.model.apply(fit.params)
        return table if self.solver != "td" or fit.trace is None else table + fit.trace

    def _solve(self, fit: Iterate, equation: Equation, step: float, source: Source) -> Iterate:
        if (self.role, self.solver) != ("q", "td"):
            return super()._solve(fit, equation, step, source)
        errors = equation.residual(self.read(fit))
        params = fit.params + step * self.model.correlate(errors)
        # Rare pairs would lag behind Q's rising level, and their actions look bad for good.
        rise = source.summary.closed * LEVEL_SHARE * step * (jnp.sum(errors) / source.scale)
        if fit.trace is None:
            return Iterate(params + self.model.constant(rise))
        return Iterate(params, fit.trace + rise)


def complete(critic: Critic) -> bool:
    """Whether it can take any value at each pair with data, and so cannot be misspecified."""
    return isinstance(critic, LinearCritic) and critic.model.complete


def linear_critic(
    role: str, features: np.ndarray | None, weights: np.ndarray, solver: str, whiten: bool
) -> LinearCritic:
    if features is None:
        kind, model, size, stable = TableCritic, Table.build(weights, whiten), weights.size, True
    else:
        kind, model = LinearCritic, Linear.build(features, weights, whiten)
        size = model.features.shape[-1]
        stable = whiten and model.complete
    return kind(model, role, chosen_solver(solver, size, stable))


def chosen_solver(solver: str, size: int, stable: bool) -> str:
    """Resolve `auto` to the fastest solver that cannot diverge on `size` features.

    `stable` says that td cannot.
    """
    if solver == "auto":
        solver = "td" if stable else "lstd" if size <= MAX_AUTO_LSTD_FEATURES else "gtd"
    if solver == "lstd" and size > MAX_LSTD_FEATURES:
        raise InputError(
            f"solver 'lstd' takes at most {MAX_LSTD_FEATURES:,} features or pairs, and a "
            f"critic has {size:,}. Use 'td' or 'gtd'."
        )
    return solver
