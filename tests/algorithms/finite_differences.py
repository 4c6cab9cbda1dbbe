"""Gradients through training against finite differences, for every kind of algorithm.

Each is taken in reverse mode: in the logarithms of the settings and of gamma, and along a random
direction of the rewards' scales and of the first policy's parameters.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxoffpac as jo
from jaxoffpac.backend.host import enable_x64

STEPS = 40
# Rounding spoils a short difference, and a draw that changes spoils a long one. The better counts.
SHIFTS = 1e-4, 1e-6


def lake() -> jo.FiniteMDP:
    """Its holes are never left, and its one reward is far away: many gradients are exactly 0."""
    return jo.problems.load("FrozenLake-v1")


def featured(count: int) -> jo.FiniteMDP:
    features = np.random.default_rng(0).normal(size=(20, 3, count))
    return jo.problems.garnet(20, 3).with_features(q=features)


def experience(continuous: bool) -> jo.Experience:
    """Nothing terminates, and one input is constant."""
    random = np.random.default_rng(0)
    here, moves = np.c_[random.normal(size=50), np.ones(50)], random.normal(size=50)
    actions = moves if continuous else moves > 0
    there = here + np.outer(actions, [0.5, 0])
    return jo.Experience.from_arrays(
        here, actions, -(there[:, 0] ** 2), there, starts=here, gamma=0.9
    )


def cartpole() -> jo.Environment:
    return jo.Environment.from_gymnax("CartPole-v1")


def steering() -> jo.Environment:
    """Continuous actions. gymnax's environments stop the gradients that would pass through them."""

    def reset(key: jax.Array) -> tuple:
        position = jax.random.normal(key, (1,))
        return position, position

    def step(key: jax.Array, position: jax.Array, push: jax.Array) -> tuple:
        position = 0.8 * position + push + 0.1 * jax.random.normal(key, (1,))
        return position, position, -(position[0] ** 2), False, False

    return jo.Environment(reset, step, (-1, 1))


# A ReLU's gradient jumps, and so does what is trained with it.
SMALL = nn.Sequential([nn.Dense(4), nn.tanh])
TABLES = jo.DROffPAC(actor_step=0.01, critic_step=0.2, batch_size=32)
LINEAR = TABLES.replace(critic_step=0.02)
NETWORKS = jo.DROffPAC(actor_step=0.001, critic_step=0.002, batch_size=16).replace(
    **dict.fromkeys(["policy", "q", "ratio", "grad_q", "grad_ratio"], SMALL)
)
REPLAY = NETWORKS.replace(estimator="I", buffer_size=32)
ONLINE = jo.TwoTimescale(actor_step=4.0, critic_step=0.5)
CASES: dict[str, tuple[jo.Algorithm, Callable[[], object]]] = {
    "tables": (TABLES, lake),
    "ac-dc": (TABLES.replace(estimator="I", kl_penalty=0.01, anneal=500.0), lake),
    "sampled": (TABLES.replace(actions="sampled", project=True), lake),
    "paper": (jo.DROffPAC.paper(actor_step=1.0, critic_step=0.03, batch_size=32), lake),
    "saddle": (LINEAR.replace(critic_one="joint"), lake),
    "lstd": (LINEAR, lambda: featured(6)),
    "large-lstd": (LINEAR.replace(estimator="I"), lambda: featured(50)),
    "networks": (NETWORKS, lambda: experience(continuous=False)),
    "continuous": (NETWORKS, lambda: experience(continuous=True)),
    "drawn-rows": (TABLES.replace(batch_size=4), lambda: jo.problems.garnet(64, 2)),
    "replay": (REPLAY, cartpole),
    "replay-continuous": (REPLAY, steering),
    "replay-paper": (
        jo.DROffPAC.paper(actor_step=0.1, critic_step=0.03, batch_size=8, buffer_size=32),
        cartpole,
    ),
    "ace": (jo.ACE(), lake),
    "two-timescale": (ONLINE, lake),
    "start-state": (ONLINE.replace(objective="start-state"), lake),
    "decoupled": (jo.Decoupled(actor_step=4.0, critic_step=0.5), lake),
    "reinforce": (jo.Reinforce(actor_step=4.0, critic_step=0.5), lambda: jo.problems.garnet(4, 2)),
    "two-timescale-continuous": (ONLINE.replace(actor_step=0.1), steering),
}


def nudged(tree: optax.Params, amount: jax.Array) -> Any:
    """`tree` in full precision, moved along a fixed direction that has no pattern."""
    flat, unflatten = ravel_pytree(optax.tree.cast(tree, float))
    return unflatten(flat + amount * np.random.default_rng(0).normal(size=flat.size))


def behaviour(policy: Any, params: optax.Params) -> jax.Array:
    """Not the parameters: Adam magnifies rounding errors along those that have no effect."""
    if hasattr(policy, "probs"):
        return policy.probs(params)
    return jax.nn.softmax(policy.outputs(params, np.eye(len(policy.scaling.centre))))


def trained(name: str, steps: int) -> tuple[Callable, dict[str, float]]:
    """A number that depends on the trained policy, with its gradient; and its inputs."""
    algorithm, problem = CASES[name]
    source = algorithm.prepare(problem())
    noise = jo.draw_noise(seed=0, steps=steps, size=algorithm.noise_size(source))
    numbers = [field.name for field in dataclasses.fields(algorithm) if "range" in field.metadata]
    given = {name: value for name in numbers if (value := getattr(algorithm, name)) is not None}

    def outcome(shifts: dict[str, jax.Array]) -> jax.Array:
        def rewarded(path: tuple, leaf: jax.Array) -> optax.Params:
            rewards = jax.tree_util.keystr(path).endswith(".rewards")
            return leaf * nudged(np.ones_like(leaf), shifts["rewards"]) if rewards else leaf

        varied = algorithm.replace(**{name: given[name] * jnp.exp(shifts[name]) for name in given})
        own = jax.tree.map_with_path(rewarded, source)
        own = own.replace(gamma=source.gamma * jnp.exp(shifts["gamma"]))
        state = varied.init(jax.random.key(0), own)
        first = varied.output(state)
        state = jax.tree.map(
            lambda part: nudged(part, shifts["params"]) if part is first else part,
            state,
            is_leaf=lambda part: part is first,
        )
        state, _ = jax.lax.scan(lambda state, noise: varied.step(state, noise, own), state, noise)
        learned = behaviour(source.policy, varied.output(state)).ravel()
        return jnp.sum(jnp.sin(learned + jnp.arange(learned.size)))

    # Adam's first step is the gradient's sign. It jumps where a last layer or a penalty is 0.
    start = 0.1 if getattr(algorithm, "policy", None) or "kl_penalty" in given else 0.0
    origin = dict.fromkeys([*given, "gamma", "rewards"], 0.0) | {"params": start}
    return jax.jit(jax.value_and_grad(outcome)), origin


def errors(name: str, steps: int = STEPS) -> dict[str, float]:
    """For each input, the gradient's error in float64, over a central difference plus 1e-4."""
    with enable_x64():
        outcome, origin = trained(name, steps)

        def error(each: str, slope: float, shift: float) -> float:
            ends = [outcome(origin | {each: origin[each] + by})[0] for by in (shift, -shift)]
            difference = float(ends[0] - ends[1]) / (2 * shift)
            return abs(slope - difference) / (abs(difference) + 1e-4)

        return {
            each: np.min([error(each, float(slope), shift) for shift in SHIFTS])
            for each, slope in outcome(origin)[1].items()
        }


def finite(name: str, steps: int = STEPS) -> bool:
    """Whether the gradient is finite in float32."""
    outcome, origin = trained(name, steps)
    return bool(np.isfinite(list(outcome(origin)[1].values())).all())
