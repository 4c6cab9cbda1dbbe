"""Store an exported policy with its own actions, for every later release and JAX to open."""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

import jaxoffpac as jo
from tests.release import cases

OBSERVATIONS = np.linspace(-2, 2, 9)[:, None]


class Smooth(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.gelu(nn.LayerNorm()(nn.Dense(4)(inputs)), approximate=False)


if __name__ == "__main__":
    folder, environment = Path(sys.argv[1]), jo.Environment(cases.reset, cases.step, (0, 1))
    algorithm = jo.TwoTimescale(policy=Smooth(), critic=cases.SMALL)
    result = jo.sweep(algorithm, environment, seeds=1, steps=20_000, evaluate=False)
    result.export_policy(folder / "policy")
    params = jax.tree.map(lambda leaf: leaf[0], result.params)
    np.savetxt(
        folder / "actions.txt", algorithm.prepare(environment).policy.act(params, OBSERVATIONS)
    )
