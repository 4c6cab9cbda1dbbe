"""The two time-scale actor-critic on gymnax's CartPole, with the default tiles and step sizes."""

import time

from common import save

import jaxoffpac as jo

SEEDS, STEPS = 8, 1_000_000

if __name__ == "__main__":
    jo.use_all_cores()
    cartpole = jo.Environment.from_gymnax("CartPole-v1").with_termination_penalty(1)
    began = time.perf_counter()
    result = jo.sweep(
        jo.TwoTimescale(), cartpole, seeds=SEEDS, steps=STEPS, record_every=STEPS // 10
    )
    lengths = 1 / result.curves["episode_ends"].isel(step=-1).values
    found = {"mean_length": float(lengths.mean()), "lengths": lengths.tolist()}
    found["seconds"] = time.perf_counter() - began
    save("online_cartpole", found, {"mean length at least 400": found["mean_length"] >= 400})
