"""The sweep itself: check the request, run its groups, and label what they found."""

import functools
import gc
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jaxoffpac import checks
from jaxoffpac.algorithms.base import is_traced
from jaxoffpac.backend.loops import Loop
from jaxoffpac.errors import InputError
from jaxoffpac.sweeps import devices, interrupts, padding
from jaxoffpac.sweeps.axes import Algorithms, Axes, Evaluations, Grid
from jaxoffpac.sweeps.case import TRACED
from jaxoffpac.sweeps.cell import Cell
from jaxoffpac.sweeps.checkpoints import migrations, store
from jaxoffpac.sweeps.design import Design, check_runs, reusable, whole
from jaxoffpac.sweeps.evaluation import MAX_EPISODES, MAX_HORIZON
from jaxoffpac.sweeps.group import Group
from jaxoffpac.sweeps.interrupts import Interrupted
from jaxoffpac.sweeps.labels import TRIAL, naming
from jaxoffpac.sweeps.loop import Job, Measure
from jaxoffpac.sweeps.plan import Plan
from jaxoffpac.sweeps.results.joining import joined
from jaxoffpac.sweeps.results.records import Records
from jaxoffpac.sweeps.results.result import SweepResult
from jaxoffpac.sweeps.variants import Environments

if TYPE_CHECKING:
    import xarray as xr

OnRecord = Callable[["xr.Dataset"], object]


class Task(NamedTuple):
    """A cell that is ready to run."""

    cell: Cell
    like: Job
    """The shapes that its job is padded to."""
    plan: Plan

    @property
    def firsts(self) -> range:
        """Each group's first run."""
        return range(0, self.cell.design.size, self.plan.group)


def sweep(
    algorithm: Algorithms,
    problem: Any,
    *,
    seeds: int | Iterable[int] = 16,
    steps: int | None = None,
    grid: Grid | None = None,
    record_every: int | Iterable[int] | None = None,
    evaluate: Evaluations = True,
    measure: Measure | None = None,
    checkpoint: str | Path | None = None,
    checkpoint_every: float = 60.0,
    memory: float | None = None,
    progress: bool = True,
    loop: Loop = "auto",
    evaluation_episodes: int = 16,
    evaluation_horizon: int = 1_000,
    on_record: OnRecord | None = None,
) -> SweepResult:
    """Train every seed of every algorithm on every problem, under every combination of `grid`.

    Seeds and numeric settings step together. Algorithms, problems and choices take turns, and
    problems of one shape share a compiled program.

    Args:
        algorithm: The algorithm and the settings that its runs share. A dict of them gives an
            `algorithm` axis.
        problem: What it learns from, such as a `FiniteMDP` or `Transitions`. A list or dict of
            them gives a `problem` axis.
        seeds: How many, counting from 0, or which.
        steps: Steps per run; by default the algorithm's `default_steps`.
        grid: A dict from settings to their values, which gives an axis for each; a dict in place
            of a list names the values. Or a list of trials, each a dict from settings to one
            value, which gives a `trial` axis. Beside the algorithm's own, the settings are
            `gamma` and an environment's parameters, as in `"environment.gravity"`.
        record_every: Steps between records, or the steps to record. By default 40 records.
        evaluate: Whether to record a `FiniteMDP`'s exact curves, which cost a linear solve per
            run and record, or an `Environment`'s `evaluation`. Where `problem` is data drawn from
            one of those, that one. For several problems, also a list or dict of these.
        measure: Further curves: a function of (algorithm, state, source) to named numbers or
            arrays.
        checkpoint: A folder to save progress in. The same call resumes from it, and a call
            with more `steps` carries on.
        checkpoint_every: Seconds between checkpoints.
        memory: Gigabytes to use per device; by default 60% of what is free.
        progress: Whether to show a progress bar on standard error.
        loop: What takes the steps: "native" machine code on a CPU, or "xla". By default the first
            wherever it can run. The result's `loop` says which it was, and why.
        evaluation_episodes: How many fresh episodes each point of `evaluation` is the mean of.
        evaluation_horizon: The steps after which such an episode is cut.
        on_record: Called with each record as it is made: an xarray `Dataset` like the result's
            `curves`, at one `step` of one cell. If it raises, any checkpoint is saved first.

    Raises:
        InputError: Before any training, if the request is malformed or cannot fit.
        Interrupted: After Ctrl-C, once the checkpoint is saved.
        SystemExit: After SIGTERM on any host, once the checkpoint is saved.
    """
    if is_traced(jnp.zeros(()) + 0):
        raise InputError(TRACED)
    if loop not in get_args(Loop):
        raise InputError(f"loop is {loop!r:.60}; expected 'auto', 'native' or 'xla'.")
    if measure and not callable(measure):
        raise InputError("measure must be a function of (algorithm, state, source) to a dict.")
    if not (on_record is None or callable(on_record)):
        raise InputError("on_record must be a function of one record.")
    further = jax.tree_util.Partial(measure) if measure else None
    checks.reals("checkpoint_every", checkpoint_every)
    limit = None if memory is None else 1e9 * checks.numbers("memory", memory, ()).item()
    episodes = whole("evaluation_episodes", evaluation_episodes, MAX_EPISODES)
    horizon = whole("evaluation_horizon", evaluation_horizon, MAX_HORIZON)

    axes = Axes.of(algorithm, problem, evaluate, {} if grid is None else grid)
    asked = reusable(seeds), steps, reusable(record_every)
    # Preparing may compile, so every design is checked first.
    designs, cells, environments, runs = [], [], Environments(), 0
    for case in axes.cases:
        # A design names the trial at fault, which need not be the cell's first.
        with naming({k: v for k, v in case.labels.items() if not (k == TRIAL and case.trials)}):
            designs.append(Design.build(case, *asked))
        check_runs(runs := runs + designs[-1].size)
    for case, design in zip(axes.cases, designs, strict=True):
        if checkpoint:
            begun_in = store.begun_in(Path(checkpoint))
            case = case._replace(
                algorithm=migrations.as_begun(case.algorithm, case.problem, begun_in)
            )
        with naming(case.labels), _tracing():
            cells.append(Cell.prepare(case, design, environments, further, episodes, horizon))
    if axes.labels or measure or TRIAL in axes.order:
        _check_curves(cells, axes)

    with store.held(Path(checkpoint)) if checkpoint else nullcontext():
        if checkpoint:
            folders = store.divided(Path(checkpoint), axes.labels, len(cells))
            cells = _stored(cells, folders, exact_records=record_every is not None)
        tasks = _planned(cells, loop, limit)
        results, finished = _run(tasks, checkpoint_every, progress, on_record)
    result = joined(axes, results)
    if not finished:
        raise Interrupted(result if result.curves.sizes["step"] else None)
    for text in result.warnings:
        warnings.warn(text, stacklevel=2)
    return result


@contextmanager
def _tracing() -> Iterator[None]:
    """Tracing makes many lasting objects, which the cycle collector would keep searching."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _check_curves(cells: Sequence[Cell], axes: Axes) -> None:
    """Trace each program, so that no cell or measure fails once something has compiled."""
    ranks: dict[str, int] = {}
    for cell in {cell.outline: cell for cell in cells}.values():
        with naming(cell.case.labels):
            for name, shape in cell.curve_shapes().items():
                if name in axes.order:
                    raise InputError(f"The curve '{name}' names an axis. Choose another name.")
                if ranks.setdefault(name, len(shape)) != len(shape):
                    raise InputError(
                        f"The curve '{name}' has {len(shape)} axes of its own here and "
                        f"{ranks[name]} elsewhere. Give each kind a name of its own."
                    )


def _stored(cells: Sequence[Cell], folders: Sequence[Path], exact_records: bool) -> list[Cell]:
    """The cells with their checkpoints. One that has not begun records where the others do."""
    stored, schedules = [], {}
    for cell, folder in zip(cells, folders, strict=True):
        asked = cell.design.schedule
        with naming(cell.case.labels):
            stored.append(cell.stored_in(folder, schedules.get(asked[-1], asked)))
        kept = schedules.setdefault(asked[-1], stored[-1].design.schedule)
        if exact_records and (missed := set(asked) - set(kept)):
            note = f"The checkpoint keeps its own records, without one at step {min(missed):,}."
            warnings.warn(note, stacklevel=3)
    return stored


def _planned(cells: Sequence[Cell], loop: Loop, memory: float | None) -> list[Task]:
    """Cells of one outline get the same shapes and the same plan, and so the same program."""
    kinds, plans, tasks = {}, {}, []
    for cell in cells:
        kinds.setdefault(cell.outline, []).append(cell.job)
    largest = {outline: padding.largest(jobs) for outline, jobs in kinds.items()}
    for cell in cells:
        like, needs = largest[cell.outline], (cell.outline, cell.group_size)
        if needs not in plans:
            with naming(cell.case.labels):
                plans[needs] = cell.padded(like).plan(loop, memory)
        tasks.append(Task(cell, like, plans[needs]))
    return tasks


def _run(
    tasks: Sequence[Task], checkpoint_every: float, progress: bool, on_record: OnRecord | None
) -> tuple[list[SweepResult], bool]:
    """The result of each cell that began, and whether all of them ran to the end."""
    total = sum(len(task.firsts) * task.cell.design.schedule[-1] for task in tasks)
    hidden = not progress or jax.process_index() > 0
    bar, results = tqdm(total=total, unit="step", unit_scale=True, disable=hidden), []
    with bar, interrupts.deferred() as interrupt:
        for task in tasks:
            result, stopped = _run_cell(task, checkpoint_every, bar, interrupt, on_record)
            results.append(result)
            if stopped:
                return results, False
    return results, True


def _run_cell(
    task: Task,
    checkpoint_every: float,
    bar: tqdm,
    interrupt: interrupts.Request,
    on_record: OnRecord | None,
) -> tuple[SweepResult, bool]:
    """The cell's result, and whether it was stopped."""
    cell, plan = task.cell.padded(task.like), task.plan
    design, saved = cell.design, cell.store
    if saved:
        saved.begin(plan.group)
    shared, before = devices.replicate(cell.job.traceable(), plan.layout.mesh), bar.n
    outcomes, stop, ran_on, last = [], False, "", design.schedule[-1]
    per_round = cell.job.algorithm.transitions_per_step(cell.job.source)
    records = on_record and Records(cell.case.labels, cell.axes, cell.optimal)

    def show(number: int, rounds: int) -> None:
        bar.update(before + number * last + min(rounds * per_round, last) - bar.n)

    def report(group: Group, first: int, index: int) -> None:
        if on_record and records:
            curves = {name: curve[:, index] for name, curve in group.curves.items()}
            found = design.schedule[index], first, curves, group.initial, group.diverged
            on_record(records.at(*found))

    for number, first in enumerate(task.firsts):
        runs = cell.runs(np.arange(first, min(first + plan.group, design.size)))
        with _tracing():
            group = Group(shared, runs, plan, design.schedule, per_round)
        if saved and (snapshot := saved.load(number)):
            group.restore(snapshot)
        saved_at = time.monotonic()
        while not (stop or group.finished):
            reported = group.recorded
            group.advance()
            show(number, group.step)
            try:
                for index in range(reported, group.recorded) if records else ():
                    devices.on_first_host(functools.partial(report, group, first, index))
            except Exception:
                if saved:
                    saved.save(number, group.snapshot())
                raise
            due = time.monotonic() - saved_at >= checkpoint_every
            stop, due = devices.agree(interrupt.is_set(), due)
            if saved and (due or stop or group.finished):
                saved.save(number, group.snapshot())
                saved_at = time.monotonic()
        show(number, group.step)
        outcomes.append(group.outcome(with_state=len(task.firsts) == 1))
        ran_on = group.loop
        if stop:
            break
    return cell.result(outcomes, ran_on), bool(stop)
