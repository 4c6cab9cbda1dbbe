"""The sweep itself: check the request, run its groups, and label what they found."""

import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from jaxoffpac import checks
from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.errors import InputError
from jaxoffpac.problems.mdp import FiniteMDP
from jaxoffpac.sweeps import checkpoints, devices, interrupts
from jaxoffpac.sweeps.checkpoints import Checkpoints
from jaxoffpac.sweeps.descriptions import describe, digest, has_own_prepare
from jaxoffpac.sweeps.design import Design
from jaxoffpac.sweeps.exact import Exact
from jaxoffpac.sweeps.fingerprint import fingerprint
from jaxoffpac.sweeps.group import Group
from jaxoffpac.sweeps.interrupts import Interrupted
from jaxoffpac.sweeps.loop import Job, Measure, is_numeric
from jaxoffpac.sweeps.plan import Plan, make_plan
from jaxoffpac.sweeps.result import Outcome, SweepResult


def sweep(
    algorithm: Algorithm,
    problem: Any,
    *,
    seeds: int | Iterable[int] = 16,
    steps: int | None = None,
    grid: Mapping[str, ArrayLike] | None = None,
    record_every: int | Iterable[int] | None = None,
    evaluate: FiniteMDP | bool = True,
    measure: Measure | None = None,
    checkpoint: str | Path | None = None,
    checkpoint_every: float = 60.0,
    memory: float | None = None,
    progress: bool = True,
) -> SweepResult:
    """Train every seed under every combination of `grid`, in one compiled program.

    Args:
        algorithm: The algorithm and the settings that all runs share.
        problem: What it learns from, such as a `FiniteMDP` or `Transitions`.
        seeds: How many, counting from 0, or which.
        steps: Steps per run; by default the algorithm's `default_steps`.
        grid: Values for any numeric settings, and for `gamma`.
        record_every: Steps between records, or the steps to record. By default 40 records.
        evaluate: Whether to record a `FiniteMDP`'s exact curves, which cost a linear solve per
            run and record. Where `problem` is data drawn from an MDP, that MDP.
        measure: Further curves: a function of (algorithm, state, source) to named numbers.
        checkpoint: A folder to save progress in. The same call resumes from it, and a call
            with more `steps` carries on.
        checkpoint_every: Seconds between checkpoints.
        memory: Gigabytes to use per device; by default 60% of what is free.
        progress: Whether to show a progress bar on standard error.

    Raises:
        InputError: Before any training, if the request is malformed or cannot fit.
        Interrupted: After Ctrl-C, once the checkpoint is saved.
    """
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"Expected an algorithm such as DROffPAC(), not {algorithm!r:.60}.")
    source = algorithm.prepare(problem)
    steps = algorithm.default_steps if steps is None else steps
    design = Design.build(algorithm, problem, seeds, grid or {}, steps, record_every)
    _warn_if_prepared(algorithm, problem, source, design)
    exact = _exact(problem, evaluate)
    if measure and not callable(measure):
        raise InputError("measure must be a function of (algorithm, state, source) to a dict.")
    further = jax.tree_util.Partial(measure) if measure else None
    job = Job(algorithm, source, tuple(filter(None, (exact, further))))
    checks.reals("checkpoint_every", checkpoint_every)
    limit = None if memory is None else 1e9 * checks.numbers("memory", memory, ()).item()

    description, store = describe(algorithm, problem, design), None
    with checkpoints.held(Path(checkpoint)) if checkpoint else nullcontext():
        if checkpoint:
            marks = fingerprint(job, design.runs(np.array(0)), problem, exact, further)
            store = Checkpoints(Path(checkpoint), algorithm, description, marks, design.schedule)
            if record_every is not None and (missed := set(design.schedule) - set(store.schedule)):
                note = f"The checkpoint keeps its own records, without one at step {min(missed):,}."
                warnings.warn(note, stacklevel=2)
            design = Design(design.seeds, design.grid, store.schedule)
        measure_bytes, group = exact.scratch_bytes if exact else 0, store and store.group_size
        plan = make_plan(job, design.size, design.schedule, measure_bytes, limit, group)
        if store:
            store.begin(plan.group)
        outcomes, finished = _run(job, design, plan, store, checkpoint_every, progress)
    optimal = exact and exact.optimal(algorithm, _gammas(design, source, exact))
    axes = {**design.grid, "seed": design.seeds}
    result = SweepResult.assemble(outcomes, axes, design.schedule, optimal, description)
    if not finished:
        raise Interrupted(result if result.curves.sizes["step"] else None)
    return result


def _warn_if_prepared(
    algorithm: Algorithm, problem: object, source: object, design: Design
) -> None:
    """Warn of a setting in the grid that a user's `prepare`, which runs only once, has used up."""

    def checksum(source: object) -> str:
        return digest(filter(is_numeric, jax.tree.leaves(source)))

    for name in design.grid.keys() - {"gamma"} if has_own_prepare(algorithm) else ():
        value = max(design.grid[name].tolist(), key=lambda value: value != getattr(algorithm, name))
        if checksum(algorithm.replace(**{name: value}).prepare(problem)) != checksum(source):
            note = f"The grid's '{name}' does not reach prepare, which runs once. Read it in step."
            warnings.warn(note, stacklevel=3)


def _gammas(design: Design, source: object, exact: Exact) -> np.ndarray:
    """The runs' discounts, with an axis for each of the grid's."""
    shape = [len(values) if name == "gamma" else 1 for name, values in design.grid.items()]
    return np.reshape(design.grid.get("gamma", getattr(source, "gamma", exact.mdp.gamma)), shape)


def _exact(problem: object, evaluate: FiniteMDP | bool) -> Exact | None:
    if not isinstance(evaluate, FiniteMDP):
        if evaluate is not True and evaluate is not False:
            raise InputError(f"evaluate is {evaluate!r:.60}; expected True, False or a FiniteMDP.")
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


def _run(
    job: Job,
    design: Design,
    plan: Plan,
    store: Checkpoints | None,
    checkpoint_every: float,
    progress: bool,
) -> tuple[list[Outcome], bool]:
    """Each group's outcome, and whether all of them ran to the end."""
    job = devices.replicate(job.traceable(), plan.layout.mesh)
    firsts, steps = range(0, design.size, plan.group), design.schedule[-1]
    hidden = not progress or jax.process_index() > 0
    bar = tqdm(total=len(firsts) * steps, unit="step", unit_scale=True, disable=hidden)
    outcomes = []
    with bar, interrupts.deferred() as interrupt:
        for number, first in enumerate(firsts):
            runs = design.runs(np.arange(first, min(first + plan.group, design.size)))
            group = Group(job, runs, plan, design.schedule)
            if store and (snapshot := store.load(number)):
                group.restore(snapshot)
            stop, saved_at = False, time.monotonic()
            while not (stop or group.finished):
                group.advance()
                bar.update(number * steps + group.step - bar.n)
                due = time.monotonic() - saved_at >= checkpoint_every
                stop, due = devices.agree(interrupt.is_set(), due)
                if store and (due or stop or group.finished):
                    store.save(number, group.snapshot())
                    saved_at = time.monotonic()
            outcomes.append(group.outcome(with_state=len(firsts) == 1))
            if stop:
                return outcomes, False
    return outcomes, True
