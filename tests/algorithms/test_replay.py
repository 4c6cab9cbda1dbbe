"""DR-Off-PAC on an environment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxoffpac as jo
from jaxoffpac.algorithms.online.returns import Returns
from jaxoffpac.backend.noise import Noise

LINEAR = jo.MLP(())
SMALL = jo.DROffPAC(
    buffer_size=200, actor_step=0.02, critic_step=0.02, batch_size=16, policy=LINEAR
).replace(q=LINEAR, ratio=LINEAR, grad_q=LINEAR, grad_ratio=LINEAR)


def detour(key, state, action):
    """Action 0 takes 0.5 and ends. Action 1 leads to a state that pays 1 for action 0."""
    onward = jnp.ravel(action)[0] > 0.5
    return 1, jnp.ones(1), jnp.where(onward, 0, 0.5 + 0.5 * state), ~onward | (state == 1), False


DETOUR = jo.Environment(lambda key: (0, jnp.zeros(1)), detour, 2, gamma=0.9)


def trained(algorithm, source, steps):
    """One run's last state and its curves, without the other programs that a sweep compiles."""

    def step(state, words):
        return algorithm.step(state, Noise(words=words, step=jnp.zeros(())), source)

    @jax.jit
    def run(key):
        words = jax.random.bits(key, (steps, algorithm.noise_size(source)), jnp.uint32)
        return jax.lax.scan(step, algorithm.init(key, source), words)

    return jax.device_get(run(jax.random.key(0)))


def test_batches_hold_the_latest_transitions_and_only_a_fall_stops_the_bootstrap():
    # An episode counts up from a random multiple of 10. It falls on action 1, or is cut off at 3.
    def reset(key):
        count = 10.0 * jax.random.randint(key, (), 0, 1_000)
        return count, count

    def step(key, count, action):
        return count + 1, count + 1, count, action == 1, count % 10 == 2

    algorithm = SMALL.replace(buffer_size=7, batch_size=64)
    source = algorithm.prepare(jo.Environment(reset, step, 2, gamma=0.5))
    stream, scaling = source.stream, source.policy.scaling

    def draw(memory, words):
        memory, batch, _ = stream.draw(memory, words, source.policy.initial, source, algorithm)
        return memory, batch

    words = jax.random.bits(jax.random.key(0), (60, stream.noise_size(algorithm)), jnp.uint32)
    run = jax.jit(lambda words: jax.lax.scan(draw, stream.init(jax.random.key(1)), words))
    memory, batches = jax.device_get(run(words))
    paid, fell = batches.curves["reward"], batches.pairs % 2 == 1
    here, entered = (
        np.round(rows[..., 0] * scaling.spread + scaling.centre)
        for rows in (batches.rows.logged, batches.rows.inputs)
    )
    for time, rewards in enumerate(batches.rewards):
        assert set(rewards) == set(paid[max(time - 6, 0) : time + 1])
    assert_array_equal(here, batches.rewards)
    assert_array_equal(batches.discounts, np.where(fell, 0, 0.5))
    assert_array_equal(entered[:, :64][~fell], here[~fell] + 1)
    assert (here[~fell] % 10 == 2).any()
    assert (entered[:, 64:] % 10 == 0).all()
    assert memory.buffer.starts.filled == 7


def test_the_rewards_statistics_follow_the_run():
    source = SMALL.prepare(DETOUR)
    greedy = source.policy.initial | {"kernel": jnp.array([[50.0, -50.0]])}

    def draw(memory, words):
        return source.stream.draw(memory, words, greedy, source, SMALL)[0], None

    words = np.full((20_000, source.stream.noise_size(SMALL)), 2**31, np.uint32)
    run = jax.jit(lambda words: jax.lax.scan(draw, source.stream.init(jax.random.key(0)), words))
    found: Returns = run(words)[0].returns
    # Half the steps go on and pay nothing; the others end and pay 1.
    assert_allclose([found.shares, found.means], [[0.5, 0.5], [0, 1]], atol=0.002)
    assert_allclose(found.deviations, 0, atol=0.002)
    assert_allclose([found.lowest, found.highest], [[0, 0], [0, 1]])


def test_it_learns_the_detour_and_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def run(steps, **options):
        return jo.sweep(SMALL, DETOUR, seeds=2, steps=steps, record_every=200, **options)

    unbroken = run(600)
    last = unbroken.curves.isel(step=-1)
    assert (last["reward"] / last["episode_ends"]).min() > 0.9
    assert set(unbroken.curves) == {"estimate", "reward", "episode_ends"}
    assert_allclose(last["estimate"], 0.9, atol=0.07)
    assert len(np.unique(unbroken.curves["estimate"].isel(step=0))) == 2
    run(200, checkpoint=tmp_path)
    resumed = run(600, checkpoint=tmp_path)
    assert resumed.curves.equals(unbroken.curves)
    jax.tree.map(assert_array_equal, resumed.params, unbroken.params)


@pytest.mark.parametrize(("estimator", "actions"), [("II", 2), ("III", 2), ("I", (0, 1))])
@pytest.mark.exhaustive
def test_the_other_estimators_and_continuous_actions_learn_it_too(estimator, actions):
    # With the action as an input, Q has to be more than linear.
    algorithm = SMALL.replace(estimator=estimator, q=LINEAR if actions == 2 else jo.MLP((16,)))
    _, curves = trained(algorithm, algorithm.prepare(DETOUR.replace(actions=actions)), 1_000)
    assert curves["reward"][-200:].sum() / curves["episode_ends"][-200:].sum() > 0.85


def test_the_papers_mean_step_is_the_exact_gradient():
    basis = jo.RandomFourier(4)
    critics = dict.fromkeys(("q", "ratio", "grad_q", "grad_ratio"), basis)
    # The actor's steps are equal and tiny, so the policy's change is their sum.
    algorithm = jo.DROffPAC.paper(actor_step=1e-6, iterate="last", kl_penalty=0.0, **critics)
    source = algorithm.prepare(DETOUR)
    policy, (state, _) = source.policy, trained(algorithm, source, 4_000)

    def objective(w):
        first, second = jax.nn.softmax(policy.outputs(w, np.array([[0.0], [1.0]])))
        # A third of the uniform policy's steps go on.
        return (1 - 0.9 / 3) * (0.5 * first[0] + 0.9 * first[1] * second[0])

    exact = jax.jit(jax.grad(objective))(policy.initial)
    for name in "kernel", "bias":
        assert_allclose(state.params[name] / (1e-6 * 4_000), exact[name], atol=0.006)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (jo.DROffPAC.paper(q=jo.MLP()), "mode='forward' needs linear critics"),
        (jo.DROffPAC(solver="gtd", whiten=False), "whiten must be True"),
        (jo.DROffPAC(critic_one="joint", estimator="II"), "needs its critics on"),
        (jo.DROffPAC(critic_one="joint", q=jo.RandomFourier(8)), "the same features"),
        (jo.DROffPAC(solver="lstd", q=jo.RandomFourier(3_000)), "at most 4,096"),
        (jo.DROffPAC(q=jo.Given(lambda _: 0.0)), "not Given"),
        (jo.DROffPAC(action_std=0.1), "actions continuous"),
        (jo.DROffPAC(buffer_size=0), "buffer_size is 0"),
    ],
)
def test_impossible_settings_are_refused(algorithm, message):
    with pytest.raises(jo.InputError, match=message):
        algorithm.prepare(DETOUR)
