"""What DR-Off-PAC achieves by default. `benchmarks/finite/targets.py` has the rest."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxoffpac as jo
from tests.reference import random_mdp

pytestmark = pytest.mark.optimised


def gap(algorithm, problem, **options):
    result = jo.sweep(algorithm, problem, seeds=4, **options)
    assert not result.diverged.any()
    return result.summary()["gap"].item()


def test_double_robustness_pays_where_q_is_misspecified():
    problem = jo.problems.random_features(jo.problems.garnet(10, 3, 3), 4)
    assert gap(jo.DROffPAC(), problem) < 0.03
    assert gap(jo.DROffPAC(estimator="I"), problem) > 0.2


def test_the_grid_is_solved_with_two_poor_ratio_critics():
    grid, quadratic = jo.problems.grid(seed=5), jo.problems.grid("quadratic").features.q
    problem = grid.with_features(ratio=quadratic, grad_ratio=quadratic)
    assert gap(jo.DROffPAC(), problem, steps=5_000, record_every=5_000) < 0.015


def test_four_poor_critics_are_not_trusted():
    with pytest.warns(UserWarning, match="Neither Q nor the ratio solves its equation"):
        jo.sweep(jo.DROffPAC(), jo.problems.grid("quadratic"), seeds=1, steps=1_000, evaluate=False)


@pytest.mark.exhaustive
def test_the_paper_preset_solves_baird():
    assert gap(jo.DROffPAC.paper(), jo.problems.baird(gamma=0.9)) < 0.02


@pytest.mark.parametrize(
    "unseen",
    [
        {"scale": 1e6, "gamma": 0.99, "skew": 1.0},
        {"scale": 1e-6, "shift": -5.0, "gamma": 0.95, "skew": 1.0},
        {"shift": -1.0, "gamma": 1.0, "terminal": 2, "skew": 2.0},
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_defaults_carry_over(unseen):
    assert gap(jo.DROffPAC(), random_mdp(11, states=12, actions=3, **unseen)) < 0.03


def test_any_optax_optimiser_finds_the_aliased_optimum():
    assert (
        gap(jo.DROffPAC(optimizer=optax.rmsprop(0.01)), jo.problems.aliased(), steps=2_000) < 0.01
    )


def test_truncation_bootstraps_and_termination_does_not():
    def estimate(terminated):
        zeros = np.zeros(5, int)
        data = jo.Transitions.from_arrays(
            zeros, zeros, np.ones(5), zeros, terminated, starts=[0], gamma=0.9
        )
        return jo.sweep(jo.DROffPAC(), data, seeds=2, steps=2_000).summary()["mean"].item()

    assert_allclose(estimate([0, 0, 0, 0, 0]), 10, rtol=1e-4)
    assert_allclose(estimate([0, 0, 0, 0, 1]), 1 / (1 - 0.9 * 0.8), rtol=0.02)


def test_masks_pins_and_the_kl_penalty_shape_the_policy():
    # A bandit in which action 2 is the best but barred, and action 3 is pinned.
    zeros = np.zeros(4, int)
    data = jo.Transitions.from_arrays(
        zeros, range(4), [0, 1, 2, 0], zeros, np.ones(4), starts=[0], allowed=[[1, 1, 0, 1]]
    ).replace(initial_policy=np.array([[0.4, 0.4, 0, 0.2]]), pinned=np.array([[0, 0, 0, 1]], bool))
    result = jo.sweep(jo.DROffPAC(), data, seeds=2, steps=4_000, grid={"kl_penalty": [0, 0.5]})
    free, penalised = result.policy.values[:, :, 0].mean(1)
    assert_allclose(free, [0, 0.8, 0, 0.2], atol=0.01)
    # The penalised optimum tilts the initial policy by exp(reward / range / penalty).
    assert_allclose(penalised[1] / penalised[0], np.e, rtol=0.05)
    assert free[2] == penalised[2] == 0


def test_the_random_iterate_is_uniform_over_the_steps():
    counting = optax.stateless(lambda updates, _: jax.tree.map(jax.numpy.ones_like, updates))
    algorithm = jo.DROffPAC(optimizer=counting, iterate="random", batch_size=1)
    result = jo.sweep(algorithm, jo.problems.baird().transitions(), seeds=4_000, steps=5)
    assert_allclose(np.bincount(result.params[:, 0, 0].astype(int)) / 4_000, [0.2] * 5, atol=0.025)
