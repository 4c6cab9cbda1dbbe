"""One of rejax's algorithms for online_replay.py, in a Python environment that has rejax.

It reads a job as JSON, and prints each seed's sums of rewards and episode ends, and the times.
"""

import json
import sys
import time
from typing import Any, NamedTuple, Self

import gymnax
import jax
import jax.numpy as jnp
import rejax


class Tally(NamedTuple):
    state: object
    totals: jax.Array


class Tallied:
    """A gymnax environment with the five results that rejax expects. It adds up what it pays."""

    def __init__(self, environment: Any) -> None:
        self.environment = environment

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["environment"], name)

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def reset(self, key: jax.Array, params: Any) -> tuple:
        observation, state = self.environment.reset(key, params)
        return observation, Tally(state, jnp.zeros(2))

    def step(self, key: jax.Array, tally: Tally, action: jax.Array, params: Any) -> tuple:
        observation, state, reward, *ends, info = self.environment.step(
            key, tally.state, action, params
        )
        done = jnp.logical_or(*ends)
        totals = tally.totals + jnp.stack([reward, done])
        return observation, Tally(state, totals), reward, done, info


def run(
    algorithm: str, environment: str, config: dict, seeds: list, steps: int, record_every: int
) -> dict:
    made, params = gymnax.make(environment)
    config |= {"env": Tallied(made), "env_params": params, "total_timesteps": steps}
    agent = getattr(rejax, algorithm).create(**config)
    iterations = record_every // (config["num_envs"] * config.get("num_steps", 1))

    def train(key: jax.Array) -> jax.Array:
        def record(state: Any, _: None) -> tuple:
            state = jax.lax.fori_loop(0, iterations, lambda _, s: agent.train_iteration(s), state)
            return state, state.env_state.totals.sum(0)

        totals = jax.lax.scan(record, agent.init_state(key), length=steps // record_every)[1]
        return jnp.diff(totals, axis=0, prepend=0)

    keys, began = jax.vmap(jax.random.key)(jnp.array(seeds)), time.process_time()
    compiled, ready = jax.jit(jax.vmap(train)).lower(keys).compile(), time.process_time()
    sums = compiled(keys).tolist()
    return {"sums": sums, "compiling": ready - began, "running": time.process_time() - ready}


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
