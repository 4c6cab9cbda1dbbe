"""One algorithm on one problem: all that is checked and prepared before its runs start."""

import dataclasses
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import jax
import numpy as np
from jax.tree_util import Partial

from jaxoffpac.backend.loops import Loop
from jaxoffpac.errors import InputError
from jaxoffpac.problems.environments import Environment
from jaxoffpac.problems.mdp import FiniteMDP
from jaxoffpac.sweeps import loop, padding, rewards
from jaxoffpac.sweeps.case import ENVIRONMENT, Case
from jaxoffpac.sweeps.checkpoints import migrations
from jaxoffpac.sweeps.checkpoints.identity import Identity, fingerprint
from jaxoffpac.sweeps.checkpoints.store import Checkpoints
from jaxoffpac.sweeps.descriptions import Json, describe, digest, has_own_prepare
from jaxoffpac.sweeps.design import Design
from jaxoffpac.sweeps.evaluation import Evaluation
from jaxoffpac.sweeps.exact import Exact
from jaxoffpac.sweeps.loop import Job, Run
from jaxoffpac.sweeps.plan import Plan, make_plan
from jaxoffpac.sweeps.results.exporting import Exports, LivePolicy
from jaxoffpac.sweeps.results.result import Outcome, SweepResult
from jaxoffpac.sweeps.variants import Environments, Variants

_first_step = jax.jit(loop.first_step)


@dataclass(frozen=True)
class Cell:
    case: Case
    problem: object
    """The case's problem as `prepare` got it: an environment is identified."""
    design: Design
    job: Job
    exact: Exact | None
    measure: Partial | None
    variants: Variants
    policy: LivePolicy | None
    store: Checkpoints | None = None

    @classmethod
    def prepare(
        cls,
        case: Case,
        design: Design,
        environments: Environments,
        measure: Partial | None,
        episodes: int,
        horizon: int,
    ) -> Self:
        cases, index = environments.variants(case, design)
        first, source = cases[0], case.algorithm.prepare(cases[0].problem)
        _warn_if_prepared(first, source, design)
        exact = None if _environment(first, source) else _exact(case.problem, case.evaluate)

        def job(variant: Case) -> Job:
            same = variant.problem is first.problem
            own = source if same else case.algorithm.prepare(variant.problem)
            evaluated = _environment(variant, own)
            evaluation = evaluated and Evaluation.build(evaluated, own.policy, episodes, horizon)
            return Job(case.algorithm, own, tuple(filter(None, (exact, measure))), evaluation)

        jobs = list(map(job, cases))
        seen = first.environment if isinstance(getattr(first, first.role), Environment) else None
        policy = LivePolicy.of([each.source.policy for each in jobs], seen)
        variants = Variants.of(jobs, index)
        return cls(case, first.problem, design, jobs[0], exact, measure, variants, policy)

    def runs(self, indices: np.ndarray) -> Run:
        """The runs at the given places of the flattened grid, in which seeds vary fastest."""
        design = self.design
        names = [name for name in design.settings if not name.startswith(ENVIRONMENT)]
        settings = {name: design.of_runs(design.settings[name], indices) for name in names}
        return Run(design.seeds_of(indices), settings, self.variants.of_runs(design, indices))

    @cached_property
    def outline(self) -> Hashable:
        return padding.outline(self.job, self.case.problem)

    @property
    def description(self) -> dict[str, Json]:
        return describe(self.case, self.design)

    def curve_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one record of each curve, found without compiling."""
        run = self.runs(np.array(0))
        *_, info, record = _first_step.eval_shape(self.job.traceable(), run)
        return dict.fromkeys(info, ()) | {name: x.shape for name, x in record.measures.items()}

    def stored_in(self, folder: Path, schedule: list[int]) -> Self:
        """This cell with a checkpoint, whose records come before the rest of `schedule`."""
        run = self.runs(np.array(0))
        marks = fingerprint(self.job, run, self.case.problem, self.exact, self.measure)
        store = Checkpoints(folder, self.case, Identity(self.description, marks), schedule)
        design = dataclasses.replace(self.design, schedule=store.schedule)
        return dataclasses.replace(self, design=design, store=store)

    @property
    def group_size(self) -> int | None:
        """The number of runs that a checkpoint has in each snapshot."""
        return self.store and self.store.group_size

    def padded(self, like: Job) -> Self:
        """This cell with the shapes of `like`, the largest job of its outline."""
        job = padding.padded(self.job, like)
        return dataclasses.replace(self, job=job, exact=self.exact and job.measures[0])

    def plan(self, chosen: Loop, memory: float | None) -> Plan:
        measure_bytes = self.exact.scratch_bytes if self.exact else 0
        plan = make_plan(self.job, self.design.size, measure_bytes, chosen, memory, self.group_size)
        if chosen == "native":
            loop.check_loop(plan.layout, self.job, self.runs(np.array(0)))
        return plan

    @cached_property
    def optimal(self) -> np.ndarray | None:
        """The best value of any policy at each point of the grid, where it is known."""
        if not self.exact:
            return None
        gamma = getattr(self.job.source, "gamma", self.exact.mdp.gamma)
        gammas = np.asarray(self.design.settings.get("gamma", gamma))
        best = self.exact.optimal(self.job.algorithm, gammas)
        return np.broadcast_to(best, self.design.shape[:-1])

    @property
    def axes(self) -> dict[str, np.ndarray]:
        return {**self.design.grid, "seed": self.design.seeds}

    def result(self, outcomes: list[Outcome], ran_on: str) -> SweepResult:
        outcomes = list(map(self._with_warnings, outcomes))
        description = self.description | {"loop": ran_on}
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), outcomes[0].params
        )
        policy = self.policy and dataclasses.replace(self.policy, params=shapes)
        variants = np.broadcast_to(self.variants.chosen, self.design.shape[:-1])
        exports = Exports([policy], np.stack([np.zeros_like(variants), variants], -1))
        given = outcomes, self.axes, self.design.schedule, self.optimal, description, exports
        return SweepResult.assemble(*given)

    def _with_warnings(self, outcome: Outcome) -> Outcome:
        means = outcome.curves.get("reward")
        found = rewards.constant_reward_warnings(self.case.algorithm, self.problem, means)
        if self.store:
            notes = migrations.notes(self.case.algorithm, self.store.begun_in)
            found |= dict.fromkeys(notes, np.array(True))
        flags = {text: np.broadcast_to(runs, len(outcome.diverged)) for text, runs in found.items()}
        return outcome._replace(warned=outcome.warned | flags)


def _warn_if_prepared(case: Case, source: object, design: Design) -> None:
    """Warn of a setting in the grid that a user's `prepare`, which runs only once, has used up."""

    def checksum(source: object) -> str:
        return digest(filter(loop.is_numeric, jax.tree.leaves(source)))

    algorithm = case.algorithm
    for name, values in design.algorithm_settings.items() if has_own_prepare(algorithm) else ():
        value = max(values.ravel().tolist(), key=lambda value: value != getattr(algorithm, name))
        if checksum(algorithm.replace(**{name: value}).prepare(case.problem)) != checksum(source):
            note = f"The grid's '{name}' does not reach prepare, which runs once. Read it in step."
            warnings.warn(f"{note} Or name its values in a dict, to prepare each.", stacklevel=1)


def _environment(case: Case, source: Any) -> Environment | None:
    """The one to evaluate on, if any. A user's algorithm may have a policy that cannot act."""
    acts = hasattr(source.policy, "act")
    if not isinstance(case.evaluate, Environment):
        online = case.evaluate is True and isinstance(case.problem, Environment)
        return cast(Environment, case.problem) if online and acts else None
    if not acts:
        raise InputError("evaluate can be an Environment only for Experience or an Environment.")
    return case.evaluate


def _exact(problem: object, evaluate: object) -> Exact | None:
    if not isinstance(evaluate, FiniteMDP):
        if evaluate is not True and evaluate is not False:
            raise InputError(
                f"evaluate is {evaluate!r:.60}; expected a bool, a FiniteMDP or an Environment."
            )
        return Exact.build(problem) if evaluate and isinstance(problem, FiniteMDP) else None
    if (shape := getattr(problem, "shape", None)) is None:
        raise InputError(
            f"evaluate needs numbered states, which {type(problem).__name__} lacks. Learn from "
            "Transitions instead, or record the policy's value with measure."
        )
    if evaluate.shape != shape:
        raise InputError(f"evaluate must be a FiniteMDP of the problem's shape, {shape}.")
    allowed = getattr(problem, "allowed", None)
    if np.any(~evaluate.offered & (True if allowed is None else allowed)):
        raise InputError("evaluate bars actions that the problem allows. Give both one `allowed`.")
    return Exact.build(evaluate)
