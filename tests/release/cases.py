"""Short runs of every algorithm, mode, solver and model, written with released names only."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxoffpac as jo

HALFWAY, STEPS = 10, 20
ROLES = "q", "ratio", "grad_q", "grad_ratio"
SMALL = jo.MLP((4,))
CURVES = "episode_ends", "estimate", "gap", "reward", "squared_gradient", "value"


def tables():
    return jo.problems.garnet(5, 2, 2)


def linear(roles=(*ROLES, "state")):
    return jo.problems.random_features(tables(), 3, roles)


def experience(continuous):
    rng = np.random.default_rng(0)
    here = rng.normal(size=(600, 2))
    push = rng.uniform(-1, 1, (600, 1)) if continuous else rng.integers(2, size=(600, 1))
    there = 0.5 * here + push
    space = {"bounds": (-1, 1)} if continuous else {}
    return jo.Experience.from_arrays(
        here,
        push,
        -(there[:, 0] ** 2),
        there,
        rng.random(600) < 0.1,
        starts=here,
        gamma=0.8,
        **space,
    )


def reset(key):
    position = jax.random.uniform(key, (1,), minval=-1, maxval=1)
    return position, position


def step(key, position, push):
    position += 0.4 * push - 0.2 + 0.05 * jax.random.normal(key, (1,))
    return position, position, -(position[0] ** 2), jnp.abs(position[0]) > 2, False


def dr(**settings):
    return jo.DROffPAC(batch_size=16, **settings)


RUNS = {
    "dr-tables": lambda: (dr(), tables()),
    "dr-paper": lambda: (jo.DROffPAC.paper(batch_size=16), linear()),
    "dr-lstd-log": lambda: (dr(form="log", kl_penalty=0.1, anneal=30), linear()),
    "dr-forward-ii": lambda: (
        dr(mode="forward", estimator="II", optimizer=optax.rmsprop(0.01)),
        linear(),
    ),
    "dr-joint-iii": lambda: (
        dr(
            critic_one="gradient-dice",
            estimator="III",
            optimizer=functools.partial(optax.sgd, momentum=0.5),
        ),
        jo.problems.aliased(),
    ),
    "dr-joint": lambda: (dr(critic_one="joint", estimator="I", project=True), linear()),
    "dr-mixed-models": lambda: (
        dr(policy=SMALL, q=SMALL, ratio=jo.Given(lambda _: jnp.ones((5, 2))), iterate="random"),
        linear(("grad_q", "state")),
    ),
    "dr-networks": lambda: (
        dr(policy=SMALL, anneal=30, **dict.fromkeys(ROLES, SMALL)),
        experience(continuous=False),
    ),
    "dr-continuous": lambda: (
        dr(policy=SMALL, q=jo.RandomFourier(8), ratio=jo.TileCoding(2, 2), estimator="I"),
        experience(continuous=True),
    ),
    "ace": lambda: (jo.ACE(batch_size=4), jo.problems.aliased()),
    "off-pac-linear": lambda: (jo.ACE(mixing=0, batch_size=4), linear()),
    "two-timescale-linear": lambda: (jo.TwoTimescale(), linear()),
    "two-timescale-environment": lambda: (
        jo.TwoTimescale(policy=jo.TileCoding(2, 2), critic=SMALL, actor_step=4.0),
        jo.Environment(reset, step, 2),
    ),
    "decoupled": lambda: (jo.Decoupled(), tables()),
    # The rest are newer than 6f07f2b.
    "dr-lazy-rows": lambda: (jo.DROffPAC(batch_size=2), jo.problems.garnet(100, 2, 2)),
    "dr-online": lambda: (jo.DROffPAC(), jo.Environment(reset, step, 2)),
    "dr-online-continuous": lambda: (
        jo.DROffPAC(buffer_size=15),
        jo.Environment(reset, step, (0, 1)),
    ),
    "dr-online-paper": lambda: (jo.DROffPAC.paper(buffer_size=15), jo.Environment(reset, step, 2)),
    "dr-gymnax": lambda: (jo.DROffPAC(), jo.Environment.from_gymnax("CartPole-v1")),
    "two-timescale-gymnax": lambda: (jo.TwoTimescale(), jo.Environment.from_gymnax("Acrobot-v1")),
    "start-state": lambda: (jo.TwoTimescale(objective="start-state"), tables()),
    "start-state-environment": lambda: (
        jo.TwoTimescale(objective="start-state"),
        jo.Environment(reset, step, (0, 1)),
    ),
    "reinforce": lambda: (jo.Reinforce(), tables()),
    "cells": lambda: ({"DR": dr(), "AC-DC": dr(estimator="I")}, [tables(), jo.problems.aliased()]),
}


def run(name, steps=STEPS, checkpoint=None):
    options = {"seeds": 2, "record_every": HALFWAY, "evaluate": False, "progress": False}
    return jo.sweep(*RUNS[name](), steps=steps, checkpoint=checkpoint, **options)


def outcome(result):
    """A run's curves and final parameters, as one vector. Later curves are left out."""
    curves = [result.curves[name].values for name in CURVES if name in result.curves]
    return np.concatenate([np.ravel(part) for part in (*curves, *jax.tree.leaves(result.params))])


def decisions():
    """A log that can be read by its labels, by its measurements, or with a continuous dose."""
    rng = np.random.default_rng(0)
    age, dose = rng.normal(40, 10, 300).round(1), rng.uniform(0, 2, 300).round(2)
    band, offer = np.where(age > 40, "old", "young"), np.where(dose > 1, "call", "wait")
    reward = ((age > 40) == (dose > 1)) + rng.normal(0, 0.1, 300).round(2)
    columns = {"band": band, "age": age, "offer": offer, "dose": dose, "reward": reward}
    return pd.DataFrame({"episode": np.arange(300) // 3, **columns})


POLICIES = {
    "table": {"state": "band", "action": "offer"},
    "network": {"features": "age", "action": "offer"},
    "continuous": {"features": "age", "action": "dose", "continuous_actions": True},
}
# How the log is read, and what `improve` is asked for.
ONE_STEP = {"features": ["age", "band"], "action": "offer", "one_step": True}
DESIGNS = {"rules": {"rules": 2}, "budget": {"max_share": {"call": 0.2}, "hidden": ()}}
