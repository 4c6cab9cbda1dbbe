"""`jaxoffpac train`: a sweep on known problems."""

import argparse
import contextlib
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import jax
import tyro

from jaxoffpac import problems
from jaxoffpac.algorithms.ace import ACE
from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.algorithms.baselines import DQN, PPO, SAC, TD3BC
from jaxoffpac.algorithms.decoupled import Decoupled
from jaxoffpac.algorithms.dr_offpac import DROffPAC
from jaxoffpac.algorithms.online.recording import experience_from_policy
from jaxoffpac.algorithms.reinforce import Reinforce
from jaxoffpac.algorithms.two_timescale import TwoTimescale
from jaxoffpac.backend.loops import Loop
from jaxoffpac.errors import InputError
from jaxoffpac.problems.environments import Environment
from jaxoffpac.problems.mdp import FiniteMDP
from jaxoffpac.storage import folders
from jaxoffpac.sweeps import Interrupted, devices, sweep, trials, use_all_cores
from jaxoffpac.sweeps.checkpoints import store
from jaxoffpac.sweeps.labels import TRIAL, Label
from jaxoffpac.sweeps.results.files import FILES
from jaxoffpac.sweeps.results.intervals import Centre
from jaxoffpac.sweeps.results.result import SweepResult
from jaxoffpac.sweeps.trials import Trial

ALGORITHMS: dict[str, Algorithm] = {
    "dr-offpac": DROffPAC(),
    "ac-dc": DROffPAC(estimator="I"),
    "paper": DROffPAC.paper(),
    "off-pac": ACE(mixing=0.0),
    "ace": ACE(),
    "two-timescale": TwoTimescale(),
    "decoupled": Decoupled(),
    "reinforce": Reinforce(),
    "sac": SAC(),
    "dqn": DQN(),
    "ppo": PPO(),
    "td3bc": TD3BC(),
}
ADAPTERS = {
    "gymnax": Environment.from_gymnax,
    "brax": Environment.from_brax,
    "jumanji": Environment.from_jumanji,
}
# Models are given in Python, as is the `Experience` that behaviour_share is about.
MODELS = "policy", "critic", "q", "ratio", "grad_q", "grad_ratio"
FLAG_TYPES: dict[str, object] = dict.fromkeys(
    (*MODELS, "behaviour_share"), tyro.conf.Suppress[object]
)
FLAG_TYPES["optimizer"] = Literal["adam", "sgd"]
SO_FAR = "so-far"
WORDS = {"true": True, "false": False, "none": None}

T = TypeVar("T")


@dataclass(frozen=True)
class Sweep:
    problem: Annotated[
        tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="[PROBLEM ...]")
    ] = ("baird",)
    """baird, boyan, aliased, garnet, grid, access-control, riverswim, icu-sepsis, a Gymnasium id or
    an .npz file. Arguments follow a colon, as in garnet:64,4,4 or baird:classic. For an online run,
    gymnax:ID, brax:NAME or jumanji:ID names an environment. Several problems give the result a
    `problem` axis."""
    algorithm: Annotated[str, tyro.conf.arg(metavar="{" + ",".join(ALGORITHMS) + "}")] = "dr-offpac"
    """Give it together with --help to see its own settings. Several, as in dr-offpac,ac-dc, give
    the result an `algorithm` axis, and each takes the settings that are given."""
    seeds: int = 16
    steps: int | None = None
    """Default: 10,000 off-policy, and a million for two-timescale and its baselines."""
    gamma: float | None = None
    """Default: the problem's own, or 0.99 for a file or an environment."""
    grid: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """A setting to sweep, as in --grid actor-step=0.001,0.01, --grid estimator=DR,I or --grid
    environment.gravity=5,10. Or a list of trials as JSON, or a .json file that holds one, as in
    --grid '[{"actor_step": 0.01, "gamma": 0.9}, {"estimator": "I"}]'."""
    record_every: int | None = None
    """Steps between records. Default: 40 records."""
    evaluation_episodes: int = 16
    """On an environment, the fresh episodes behind each point of the curve `evaluation`."""
    evaluation_horizon: int = 1_000
    """The steps after which such an episode is cut."""
    offline: int | None = None
    """Learn from this many transitions of random actions, and only evaluate in the environment."""
    random_features: int | None = None
    """Put Q and its gradient, or the two time-scale critic and policy, on this many features."""
    termination_penalty: float = 0.0
    """Subtracted from the reward of every terminating step."""
    centre: Centre = "mean"
    """What is printed of the runs: their mean, or their interquartile mean."""
    curve: str | None = None
    """The curve to print, such as gap. Default: value, or on an environment evaluation."""
    pool: bool | None = None
    """Whether to print all problems' runs together. Default: only for iqm."""
    baseline: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """Print paired differences from these runs, as in --baseline algorithm=ac-dc."""
    out: Path | None = None
    """Default: a new folder under runs/."""
    overwrite: bool = False
    """Replace earlier results in --out."""
    checkpoint: Path | None = None
    """Keep the checkpoint here, to carry on later with more --steps. Default: OUT.checkpoint,
    removed on success. Either way the same command resumes an interrupted sweep."""
    checkpoint_every: float = 60.0
    """Seconds between checkpoints."""
    memory: float | None = None
    """Gigabytes to use per device. Default: 60% of what is free."""
    loop: Loop = "auto"
    """What takes the steps: native machine code on a CPU, or XLA. Default: native if it can."""
    distributed: bool = False
    """Join the other hosts of a Slurm job or a TPU pod."""
    deterministic: bool = False
    """Make a GPU repeat its results exactly, at a cost in speed."""


def runner(flags: list[str]) -> Callable[..., None]:
    """The command, with the chosen algorithm's settings as further flags."""
    parser = argparse.ArgumentParser("jaxoffpac train", add_help=False, allow_abbrev=False)
    parser.add_argument("--algorithm", default=Sweep.algorithm)
    names = parser.parse_known_args(flags)[0].algorithm.split(",")
    for name in names:
        if name not in ALGORITHMS:
            raise InputError(f"Unknown algorithm '{name}'. Choose from {', '.join(ALGORITHMS)}.")
    typed = {flag.partition("=")[0].replace("-", "_").removeprefix("__") for flag in flags}

    # tyro warns of `Algorithm`'s type parameters, which no setting uses.
    warnings.filterwarnings("ignore", "Could not resolve type parameter")
    preset = ALGORITHMS[names[0]]
    flagged = _with_flags(type(preset))

    def run(sweep: Sweep, settings: Algorithm = flagged(**vars(preset))) -> None:  # noqa: B008
        """Train many seeds of an algorithm on a known problem."""
        given = {k: v for k, v in vars(settings).items() if typed & {k, f"no_{k}"}}
        others = {name: _configured(name, given) for name in names[1:]}
        train(sweep, {names[0]: preset.replace(**vars(settings))} | others)

    run.__annotations__["settings"] = flagged
    return run


def _configured(name: str, settings: dict[str, object]) -> Algorithm:
    if lacking := sorted(settings.keys() - vars(ALGORITHMS[name]).keys()):
        raise InputError(f"{name} takes no --{lacking[0].replace('_', '-')}. Train it apart.")
    return ALGORITHMS[name].replace(**settings)


def _with_flags(kind: type[Algorithm]) -> type[Algorithm]:
    """A subclass whose settings have the types that a command line can offer."""
    retyped = {name: FLAG_TYPES[name] for name in vars(kind()) if name in FLAG_TYPES}
    defaults = {name: getattr(kind, name) for name in retyped}
    return type(
        kind.__name__, (kind,), {"__annotations__": retyped, "__doc__": kind.__doc__, **defaults}
    )


def train(options: Sweep, algorithms: dict[str, Algorithm]) -> None:
    if options.deterministic:
        devices.use_deterministic_ops()
    # A program that calls `main` may have set up its devices already.
    with contextlib.suppress(InputError):
        use_all_cores()
    if options.distributed and not jax.distributed.is_initialized():
        _join_hosts()
    if options.gamma is not None and all(each.average_reward for each in algorithms.values()):
        raise InputError(f"{options.algorithm} maximises the reward per step; it takes no --gamma.")
    name = "-".join([Path(options.problem[0].partition(":")[0]).stem, *algorithms])
    with contextlib.ExitStack() as held:
        output = folders.reserved(options.out, name, options.overwrite, FILES)
        out = Path(devices.on_first_host(lambda: str(held.enter_context(output))))
        checkpoint = options.checkpoint or Path(f"{out.resolve()}.checkpoint")
        if checkpoint.resolve().is_relative_to(out.resolve()):
            raise InputError("--checkpoint must lie outside --out, which is written at the end.")
        held.enter_context(store.held(checkpoint))
        folders.check_writable(checkpoint / SO_FAR, True, FILES)
        folders.check_spared(out, map(Path, (*options.problem, *filter(_is_file, options.grid))))
        _train(options, algorithms, out, checkpoint)


def _train(options: Sweep, algorithms: dict[str, Algorithm], out: Path, checkpoint: Path) -> None:
    grid = _grid(options.grid)
    loaded = {name: _problem(name, options) for name in options.problem}
    axes = grid if isinstance(grid, dict) else {TRIAL: range(len(grid))}
    baseline = _baseline(options.baseline, {"algorithm": algorithms, "problem": loaded} | axes)
    try:
        result = sweep(
            _one_or_several(algorithms),
            _one_or_several(_learned_from(loaded, options.offline)),
            evaluate=options.offline is None or _one_or_several(loaded),
            seeds=options.seeds,
            steps=options.steps,
            grid=grid,
            record_every=options.record_every,
            checkpoint=checkpoint,
            checkpoint_every=options.checkpoint_every,
            memory=options.memory,
            loop=options.loop,
            evaluation_episodes=options.evaluation_episodes,
            evaluation_horizon=options.evaluation_horizon,
        )
    except Interrupted as stop:
        if stop.result is not None:
            stop.result.save(checkpoint / SO_FAR, overwrite=True)
            print(f"{stop.result}\nSaved in {checkpoint / SO_FAR}")
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
    result.description["problem"] = " ".join(loaded)
    result.save(out, overwrite=options.overwrite)
    if jax.process_index() == 0:
        if options.checkpoint is None:
            folders.remove_output(checkpoint / SO_FAR)
            store.remove(checkpoint)
        print(f"{result}\nThe loop was {result.loop}.")
        print(f"Saved in {out}: summary.csv, curves.png and the policies")
        if options.curve or options.centre != "mean" or options.pool or baseline:
            _print_summary(result, options, baseline)


def _one_or_several(named: dict[str, T]) -> T | dict[str, T]:
    return named if len(named) > 1 else next(iter(named.values()))


def _print_summary(result: SweepResult, options: Sweep, baseline: dict[str, Label]) -> None:
    table = result.summary(options.curve, options.centre, pool=options.pool, baseline=baseline)
    less = f", minus the runs at {' '.join(options.baseline)}" if baseline else ""
    print(f"\n{options.centre} of {options.curve or 'the same curve'}{less}")
    print(table.to_string(float_format="{:.5g}".format))


def _join_hosts() -> None:
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(f"--distributed found no Slurm job or TPU pod: {error}") from error


def _problem(given: str, options: Sweep) -> FiniteMDP | Environment:
    library, _, name = given.partition(":")
    if library in ADAPTERS:
        if options.random_features is not None:
            warnings.warn("--random-features does nothing on an environment.", stacklevel=1)
        environment = ADAPTERS[library](name)
        if options.gamma is not None:
            environment = environment.replace(gamma=options.gamma)
        return environment.with_termination_penalty(options.termination_penalty)
    problem = problems.load(given, options.gamma)
    if options.random_features is not None:
        problem = problems.random_features(problem, options.random_features)
    return problem.with_termination_penalty(options.termination_penalty)


def _learned_from(loaded: Mapping[str, object], steps: int | None) -> dict[str, object]:
    """The problems themselves, or `steps` random transitions of each."""
    if steps is None:
        return dict(loaded)
    recorded = {}
    for name, problem in loaded.items():
        if not isinstance(problem, Environment):
            raise InputError(f"--offline needs an environment such as gymnax:ID, and not {name}.")
        recorded[name] = experience_from_policy(problem, steps=steps)
    return recorded


def _grid(texts: Sequence[str]) -> dict[str, list[Label]] | list[Trial]:
    listed = [text for text in texts if _is_file(text) or text.lstrip().startswith("[")]
    if listed and len(listed) < len(texts):
        raise InputError("--grid takes either settings with their values or lists of trials.")
    if listed:
        return [trial for text in listed for trial in _trials(text)]
    grid: dict[str, list[Label]] = {}
    for name, values in map(_axis, texts):
        grid[name] = [value for value in grid.get(name, ()) if value not in values] + values
    return grid


def _is_file(text: str) -> bool:
    return text.lower().endswith(".json")


def _trials(text: str) -> list[Trial]:
    try:
        found = json.loads(Path(text).read_bytes() if _is_file(text) else text)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the trials in --grid {text:.60}: {error}") from error
    return [{k.replace("-", "_"): v for k, v in trial.items()} for trial in trials.listed(found)]


def _axis(text: str) -> tuple[str, list[Label]]:
    name, _, values = text.partition("=")
    if not all(words := values.split(",")):
        raise InputError(f"Cannot read --grid {text}; expected NAME=NUMBER,NUMBER,... or words.")
    return name.replace("-", "_"), list(map(_value, words))


def _value(word: str) -> Label:
    try:
        return int(number) if (number := float(word)).is_integer() else number
    except ValueError:
        return WORDS.get(word.lower(), word)


def _baseline(texts: Iterable[str], axes: Mapping[str, Iterable[Label]]) -> dict[str, Label]:
    """The labels that --baseline names, checked before any training."""
    baseline = {}
    for text in texts:
        name, _, word = text.partition("=")
        labels = list(axes.get(name := name.replace("-", "_"), ()))
        baseline[name] = word if word in labels else _value(word)
        if baseline[name] not in labels or len(labels) < 2:
            raise InputError(
                f"--baseline {text} is no part of this sweep. Name one of several algorithms or "
                "problems, or a value of --grid, as in algorithm=ac-dc."
            )
    return baseline
