import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxoffpac as jo

ARRAYS = {
    "transitions": np.full((3, 2, 3), 1 / 3),
    "rewards": np.arange(6).reshape(3, 2),
    "initial": np.array([1.0, 0, 0]),
}


def changed(name, index, value):
    array = ARRAYS[name].astype(float)
    array[index] = value
    return {name: array}


def load(folder, **arrays):
    kept = {name: array for name, array in (ARRAYS | arrays).items() if array is not None}
    np.savez(folder / "mdp.npz", **kept)
    return jo.problems.load(folder / "mdp.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (changed("transitions", (2, 1, 0), 0.5), "transitions[2, 1] sums to 1.16667"),
        (changed("transitions", (0, 1), [2, -1, 0]), "transitions[0, 1, 1] is negative"),
        ({"transitions": np.full((2, 3, 3), 1 / 3)}, "in the order (S, A, S)"),
        (changed("rewards", (1, 0), np.nan), "rewards[1, 0] is not a finite number"),
        ({"rewards": np.zeros((2, 3))}, "expected (3, 2) or (3, 2, 3)"),
        ({"rewards": np.full((3, 2), "one")}, "rewards must be an array of real numbers"),
        ({"rewards": np.full((3, 2), None)}, "not an .npz file of numeric arrays"),
        ({"initial": np.ones(3)}, "initial sums to 3"),
        ({"initial": None}, "no 'initial' array"),
        ({"terminal": [2]}, "terminal has shape (1,)"),
        ({"terminals": [0, 0, 1]}, "unknown array 'terminals'"),
        ({"data": np.zeros((3, 2))}, "data is zero everywhere"),
        ({"features_q": np.ones((3, 4))}, "features_q has shape (3, 4); expected (3, 2, k)"),
        ({"state_features": np.ones((2, 4))}, "state_features has shape (2, 4)"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, arrays, message):
    with pytest.raises(jo.InputError, match=re.escape(message)):
        load(tmp_path, **arrays)


def test_a_terminal_states_own_rows_are_ignored(tmp_path):
    mdp = load(tmp_path, **changed("transitions", 2, 0), terminal=[False, False, True])
    # V0 = (2 V / 3), V1 = 2 + (2 V / 3) with V their mean, when action 0 is always taken.
    values = jo.oracles.state_values(mdp.replace(gamma=1.0), np.eye(2)[[0, 0, 0]])
    assert_allclose(values, [2, 4, 0], atol=1e-5)
    assert not mdp.data[2].any()


def test_gamma_one_needs_an_end_and_average_reward_one_class():
    with pytest.raises(jo.InputError, match="no episode ends from state 0"):
        jo.sweep(jo.DROffPAC(), jo.problems.baird(gamma=1.0))
    islands = jo.FiniteMDP.from_arrays(np.eye(2)[:, None], [[0], [1]], [0.5, 0.5])
    with pytest.raises(jo.InputError, match="States 0 and 1 can never reach each other"):
        jo.sweep(jo.TwoTimescale(), islands)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bard", "Unknown problem 'bard'"),
        ("garnet:a", "expected garnet:STATES,ACTIONS,BRANCHING,SEED"),
        ("garnet:3,2,9", "branching <= states"),
        ("baird:other", "one-hot, classic or low-rank"),
        ("Taxi-v3", "Gymnasium cannot make 'Taxi-v3'"),
        ("CartPole-v1", "no transition table"),
        ("absent.npz", "Cannot read absent.npz"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(jo.InputError, match=re.escape(message)):
        jo.problems.load(name)


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [("gymnasium", "Taxi-v4", "gymnasium"), ("icu_sepsis", "icu-sepsis", "icu-sepsis")],
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(jo.InputError, match=re.escape(f"pip install '.[{extra}]'")):
        jo.problems.load(name)


def test_boyans_hats_interpolate_between_every_fourth_state():
    hats = jo.problems.load("boyan:hats").features.ratio
    assert_allclose(hats[:, 1, 4:] @ [0, 4, 8, 12], np.arange(13))
    assert not hats[:, 1, :4].any()


def test_transitions_refuse_identifiers_as_states():
    with pytest.raises(jo.InputError, match="past the limit"):
        jo.Transitions.from_arrays([10**9], [3], [0.0], [0], starts=[0])


def test_the_grid_has_its_known_values_and_a_log_that_favours_the_goal():
    grid = jo.problems.load("grid")
    assert_allclose(jo.oracles.expected_return(grid, np.full(grid.shape, 0.25)), 22.75, atol=0.01)
    assert_allclose(jo.oracles.optimal_return(grid), 95.44, atol=0.01)
    assert grid.data.sum(1).argmax() == 99
    assert jo.problems.load("grid:quadratic,3").features.q.shape == (100, 4, 24)
