"""DR-Off-PAC with networks, against gradients that are known exactly."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxoffpac as jo
from jaxoffpac.models.networks import Scaling
from jaxoffpac.models.observed_policy import ObservedPolicy
from tests.algorithms import exact_gradients as exact

pytestmark = pytest.mark.optimised

ROWS = np.arange(8.0).reshape(4, 2)


def test_the_closed_form_cost_is_that_of_simulated_episodes():
    data = exact.linear_quadratic_data(0, episodes=4_000, steps=80)
    simulated = -(exact.GAMMA ** np.arange(80)) @ data.rewards.reshape(80, -1).mean(1)
    closed = float(jax.jit(exact.cost)(np.zeros((2, 2)), np.zeros(2), np.ones(2)))
    assert closed == pytest.approx(simulated, rel=0.03)


@pytest.mark.exhaustive
def test_a_gaussian_policys_gradient_points_along_the_true_one():
    assert exact.linear_quadratic_cosine(seed=0, steps=1_500) > 0.98


def test_an_mlp_policys_gradient_is_exact_and_survives_a_weak_q():
    errors = exact.finite_errors(seed=0, steps=2_000)
    assert errors["exact"] < 1e-4
    assert errors["weak_q"] < errors["weak_q_ac_dc"] / 5


def test_every_kind_of_model_learns_a_finite_problem():
    problem = jo.problems.garnet().with_features(state=np.linspace(-1, 1, 10)[:, None])
    algorithm = jo.DROffPAC(
        policy=nn.Dense(8),
        q=jo.TileCoding(2, 30),
        ratio=jo.RandomFourier(32),
        estimator="I",
        actor_step=0.01,
        critic_step=0.01,
    )
    result = jo.sweep(algorithm, problem, seeds=1, steps=1_500, record_every=1_500, progress=False)
    assert result.curves["gap"].item() < 0.1


def test_actions_are_discrete_or_continuous_as_stated():
    def head(actions, **stated):
        return jo.Experience.from_arrays(ROWS, actions, [0] * 4, ROWS, starts=ROWS, **stated).head

    assert head([0, 2, 1, 0]).outputs == head([[0.0], [2], [1], [0]], num_actions=3).outputs == 3
    assert not head([20.0, 30, 20, 30]).bounded
    assert head([20, 30, 20, 30], bounds=(0, 40)).bounded


def test_a_column_with_a_large_offset_keeps_its_detail():
    observations = 1e9 + ROWS / 100
    policy = ObservedPolicy.build(
        jo.MLP(()),
        jo.Experience.from_arrays(ROWS, [0, 1, 0, 1], [0] * 4, ROWS, starts=ROWS).head,
        Scaling.of(observations),
    )
    outputs = policy.outputs(policy.initial | {"kernel": np.eye(2)}, observations)
    np.testing.assert_allclose(outputs, (ROWS - ROWS.mean(0)) / ROWS.std(0), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"next_observations": ROWS[:3]}, {}, "next_observations has shape"),
        ({"starts": [[np.nan, 0]]}, {}, r"starts\[0, 0\]"),
        ({"bounds": (0, 2)}, {}, r"actions\[3, 0\] is outside"),
        ({"gamma": 1}, {}, "no transition terminates"),
        ({}, {"mode": "forward"}, "need mode='adjoint'"),
        ({}, {"action_std": 0.0}, "action_std"),
        ({}, {"policy": "mlp"}, "Flax Linen module"),
    ],
)
def test_bad_requests_are_refused(changes, settings, message):
    arrays = {"observations": ROWS, "next_observations": ROWS, "starts": ROWS}
    arrays |= {"actions": [0.0, 1, 2, 3], "rewards": [0] * 4} | changes
    with pytest.raises(jo.InputError, match=message):
        jo.DROffPAC(**settings).prepare(jo.Experience.from_arrays(**arrays))
