"""Calls that between them reach every jitted program and every part. Prints what they showed."""

# isort: off
from tests.accelerators.pretend import PACKAGE, OnTheHost, Seen

# isort: on
import ast
import contextlib
import gc
import importlib
import json
import pkgutil
import tempfile
import warnings

import jax
import numpy as np
import optax
from flax import struct

import jaxoffpac as jo
from jaxoffpac.models.networks import StateNnx
from jaxoffpac.papers import baselines, convergence, double_robustness, two_timescale_rates
from jaxoffpac.papers.runs import Size
from tests.accelerators import computed
from tests.release import cases

MDP = cases.linear()
RELEASED = [name for name in cases.RUNS if name not in (*computed.NAMES, "off-pac-linear")]


def sweep(algorithm, problem, **options):
    Seen.doing = f"{algorithm!r:.200} on {type(problem).__name__}"
    small = {"seeds": 2, "steps": 2, "record_every": 2, "evaluate": False, "progress": False}
    return jo.sweep(algorithm, problem, **small | options)


def nnx_layer():
    try:
        from flax import nnx
    except ImportError:  # A new JAX can break it until Flax follows.
        Seen.kinds.add(StateNnx)
        return None
    return nnx.Linear(1, 2, precision="highest", rngs=nnx.Rngs(0))


def sweeps():
    for name in RELEASED:
        sweep(*cases.RUNS[name](), evaluate=name == "dr-tables")
    environment = jo.Environment(cases.reset, cases.step, 2)
    algorithm = jo.TwoTimescale()
    jo.train(algorithm, algorithm.prepare(MDP), 0, 2)
    sweep(jo.DROffPAC(policy=nnx_layer(), q=jo.Structured(cases.SMALL)), environment)
    sweep(jo.DROffPAC(estimator="I", solver="gtd"), environment)
    sweep(jo.DROffPAC(objective="average-reward"), MDP)
    sweep(jo.DROffPAC(action_gradient="score", estimator="I"), cases.experience(continuous=True))
    jo.experience_from_policy(environment, steps=2)
    sweep(jo.SAC(), environment.replace(actions=(-1, 1)))
    sweep(jo.DQN(), environment)
    sweep(jo.PPO(), environment)
    for continuous in False, True:
        sweep(jo.TD3BC(), cases.experience(continuous=continuous))
    scheduled = jo.TwoTimescale(actor_step=optax.constant_schedule(1.0))
    with tempfile.TemporaryDirectory() as folder:
        sweep(
            scheduled,
            MDP,
            evaluate=True,
            measure=two_timescale_rates.critic_errors(MDP),
            checkpoint=folder,
        )


def exported():
    varied = jo.Environment.parameterised(lambda g: jo.Environment(cases.reset, cases.step, 2), g=1)
    result = sweep(jo.TwoTimescale(), varied, grid={"environment.g": [1, 2]}, evaluate=True)
    result.diverged[:] = False  # Every program here returns ones.
    with tempfile.TemporaryDirectory() as folder:
        result.export_policy(folder, **{"environment.g": 2})
        jo.load_policy(folder).act([0.0])


def logs():
    policy = jo.DROffPAC(policy=cases.SMALL).prepare(cases.experience(continuous=False)).policy
    policy.act(policy.initial, np.zeros((1, 2)))
    jo.improve(jo.read_log(cases.decisions(), one_step=True, **cases.POLICIES["network"]))


def papers():
    with contextlib.suppress(OnTheHost):
        jo.check_assumptions(jo.TwoTimescale(), MDP)
    with contextlib.suppress(OnTheHost):
        double_robustness.planted_errors(1)
    baselines._on_behaviour(MDP)
    convergence.BATCH_SIZES = (8,)
    convergence._against_batch_size(Size(2, 200))


def unexported():
    """The lines that jit something which no call has reached. `backend/` only passes them on."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            name = getattr(node, "attr", getattr(node, "id", None))
            missed = (
                name in ("jit", "jit_with", "pmap") and (str(path), node.lineno) not in Seen.lines
            )
            if missed and path.parent.name != "backend":
                yield f"{path.relative_to(PACKAGE)}:{node.lineno}"


def unused_parts():
    """The algorithms, streams, critics and models that were in no exported program."""
    for module in pkgutil.walk_packages([str(PACKAGE / "algorithms")], "jaxoffpac.algorithms."):
        importlib.import_module(module.name)
    kinds = [struct.PyTreeNode]
    for kind in kinds:
        kinds += kind.__subclasses__()
        is_part = kind.__module__.startswith(("jaxoffpac.algorithms", "jaxoffpac.models"))
        if is_part and kind not in Seen.kinds:
            yield f"{kind.__module__}.{kind.__name__}"


if __name__ == "__main__":
    gc.disable()
    warnings.simplefilter("ignore")
    Seen.computing = True
    found = computed.outcomes()
    third = np.full((1, 1), 1 / 3, np.float32)
    found["a plain product"] = jax.jit(jax.numpy.dot)(third, np.eye(1)).item()
    Seen.computing = False
    for workload in sweeps, exported, logs, papers:
        Seen.doing = workload.__name__
        workload()
    found |= {"faults": Seen.faults, "programs": len(Seen.programs)}
    print(json.dumps(found | {"unexported": [*unexported()], "unused": [*unused_parts()]}))
