"""The native loop against XLA's, on each kind of operation and on whole steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxoffpac as jo
from jaxoffpac.backend.native import linking, loop
from jaxoffpac.backend.native.programs import Unsupported
from jaxoffpac.backend.sampling import add_at, take

# Both compilers work as hard here as they do for users.
pytestmark = pytest.mark.optimised

RANDOM = np.random.default_rng(0)
SHARED = RANDOM.normal(size=(37, 5)).astype(np.float32)
EDGES = np.float32([0, -0.0, 1, -2.5, 88.5, 89, -87, -200, 3e9, -3e9, np.inf, -np.inf, np.nan])
WHOLE = np.int32([0, 1, -1, 7, -7, 31, 32, 40, 2**31 - 1, -(2**31)])
# Alone, and in two groups of lanes of which the second is not full.
RUNS = 2, 19


@pytest.fixture(autouse=True, params=["host", pytest.param("AVX2", marks=pytest.mark.exhaustive)])
def processor(request, monkeypatch):
    """LLVM lowers wide vectors in other ways for a processor that lacks them."""
    if request.param == "AVX2":
        linking._host()
        monkeypatch.setattr(linking, "_host", lambda: ("haswell", ""))


def natively(step, settings, carry, steps):
    def ticks(first, length):
        return [first + jnp.arange(length)]

    def scan(settings, carry):
        first = jax.tree.map(lambda leaf: leaf[0], (settings, carry, ticks(0, 1)))
        return loop.scan(jax.make_jaxpr(step)(*first), settings, carry, steps, ticks)[0]

    return jax.jit(scan)(settings, carry)


def assert_as_in_xla(step, settings, carry, steps=1, atol=2e-5):
    def scan(settings, carry):
        ticks = [jnp.arange(steps)]
        return lax.scan(lambda now, tick: (step(settings, now, tick), None), carry, ticks)[0]

    expected = jax.jit(jax.vmap(scan))(settings, carry)
    for at, found in enumerate(natively(step, settings, carry, steps)):
        tolerances = {"rtol": 3e-6, "atol": atol} if found.dtype.kind == "f" else {"rtol": 0}
        np.testing.assert_allclose(found, expected[at], err_msg=f"leaf {at}", **tolerances)


def assert_results(function, *arrays, atol=2e-5):
    """`arrays` are part of the carry, so that XLA cannot take the work upon itself."""
    shapes = jax.eval_shape(jax.vmap(function), *arrays)
    carry = [*arrays, *(np.zeros(each.shape, each.dtype) for each in shapes)]

    def step(settings, carry, ticks):
        return [*carry[: len(arrays)], *function(*carry[: len(arrays)])]

    assert_as_in_xla(step, [np.arange(len(arrays[0]))], carry, atol=atol)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def test_floats_at_their_edges():
    def function(x, y):
        unary = jnp.exp, jnp.abs, jnp.floor, jnp.sign, jnp.isfinite, jnp.negative, jax.nn.sigmoid
        binary = jnp.maximum, jnp.minimum, lax.div, lax.sub, lax.lt, lax.ge, lax.ne, lax.eq
        casts = (x.astype(kind) for kind in (np.int32, np.uint32, bool))
        powers = x**3, x**-2, lax.rsqrt(x), jnp.log(x), lax.clamp(-1.0, x, 2.0)
        return [*(f(x) for f in unary), *(f(x, y) for f in binary), *casts, *powers]

    assert_results(function, *np.meshgrid(EDGES, EDGES), atol=0)


def test_integers_at_their_edges():
    def function(x, y):
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        binary = *shifts, lax.div, lax.rem, lax.mul, lax.max, lax.lt, lax.bitwise_xor
        both = (x, y), (x.astype(np.uint32), y.astype(np.uint32))
        casts = (z.astype(kind) for z in both[1] for kind in (np.float32, np.int8))
        return [*(f(*pair) for f in binary for pair in both), *casts, ~x, abs(x), ~(x > y)]

    assert_results(function, *np.meshgrid(WHOLE, WHOLE))


def test_the_exponential_is_within_a_few_roundings():
    x = np.linspace(-87, 88, 4000, dtype=np.float32)[None]
    (found,) = natively(lambda _, x, __: [jnp.exp(x[0])], [np.zeros(1)], [x], 1)
    np.testing.assert_allclose(found, np.exp(x.astype(float)), rtol=3e-7)


@pytest.mark.parametrize("runs", RUNS)
def test_reductions_products_and_views(runs):
    def function(x, y):
        reduced = x.sum(), x.sum(0), x.max(1), y.min((0, 2)), (x > 2).any(0), (x > -2).all()
        products = x.T @ x, SHARED @ x[0], x[1] @ SHARED.T, jnp.einsum("abc,ac->ba", y, y[:, 0])
        views = x[1::3, ::2], x.T.reshape(-1), *jnp.split(x, [7]), jnp.stack([x[0], x[3]], 1)
        joined = jnp.concatenate([x, 2 * x[:, :2], SHARED], 1), jnp.eye(5) * x[:5]
        return [*reduced, *products, *views, *joined, jnp.cumsum(y, 1), x.argmax(0)]

    assert_results(function, normal(runs, 37, 5), normal(runs, 2, 3, 4))


@pytest.mark.parametrize("runs", RUNS)
def test_indexing_within_and_beyond_the_bounds(runs):
    def function(x, inside, anywhere):
        read = x[inside], x[inside, inside % 5], jnp.asarray(SHARED)[inside[0]], x.T[:, inside]
        clipped = jnp.take(x, anywhere, 0, mode="clip"), lax.dynamic_slice(x, anywhere[:2], (3, 2))
        batched = jax.vmap(lambda row, at: row[at])(x[:21], inside % 5)
        added = x.at[inside].add(x[:21]), jnp.zeros(37).at[anywhere].add(x[:21, 0])
        put = x.at[anywhere[0]].set(1.0), lax.dynamic_update_slice(x, x[:2, :2], anywhere[:2])
        return [*read, *clipped, batched, *added, *put]

    places = RANDOM.integers(0, 37, (runs, 21)), RANDOM.integers(-90, 90, (runs, 21))
    assert_results(function, normal(runs, 37, 5), *map(np.int32, places))


@pytest.mark.parametrize("runs", RUNS)
def test_plain_indexing_beyond_the_bounds_is_as_in_xla(runs):
    def function(x, at):
        slope = jax.grad(lambda x: (x[at] ** 2).sum())(x)
        short, long = (lax.dynamic_slice(SHARED[:, 0], at[:1], (n,)) for n in (4, 36))
        return [x[at], x[at.astype(np.uint8)], slope, short + long[:4]]

    places = np.int32(RANDOM.integers(-15, 15, (runs, 6)))
    assert_results(function, normal(runs, 5), places)


def test_products_of_flags_and_of_mixed_types():
    def function(x, whole):
        small = whole.astype(np.int8)
        wide = lax.dot(small, small, preferred_element_type=np.int32)
        return [(x > 0) @ (x > 0).T, (x > 0) @ x.T, x @ whole, wide]

    assert_results(function, normal(2, 7, 5), np.int32(RANDOM.integers(-20, 20, (2, 5))))


@pytest.mark.parametrize("steps", [0, loop.BLOCK, loop.BLOCK + 3])
def test_every_step_is_taken_once_across_blocks(steps):
    (found,) = natively(
        lambda _, x, tick: [x[0] + tick[0] + 1], [np.zeros(1)], [np.int32([0])], steps
    )
    assert found == steps * (steps + 1) // 2


@pytest.mark.parametrize("runs", RUNS)
def test_updates_in_place_read_the_carry_from_before_the_step(runs):
    def step(settings, carry, ticks):
        (rate,), (a, b, c, d, e), (tick,) = settings, carry, ticks
        before = 2 * c
        moved = c.at[tick].add(rate * c[tick + 1])
        inner = lax.fori_loop(0, 3, lambda i, x: x + a[i, i] * e[i], jnp.zeros(9))
        return [a.T + rate / (1 + tick), d, moved, b + before - moved, e + inner / 9]

    carry = [normal(runs, 9, 9) for _ in range(5)]
    assert_as_in_xla(step, [normal(runs)], carry, steps=4)


def test_work_that_needs_no_state_is_hoisted_correctly():
    def step(settings, carry, ticks):
        (rate,), (vector, places, _), (tick,) = settings, carry, ticks
        early = (jnp.arange(2) + tick) % 7
        tallies = add_at(jnp.zeros(7), places, take(vector, early[0]) * rate)
        moved = add_at(vector, places, take(vector, places) * take(SHARED[:, 0], places))
        return [moved + tallies + jnp.sin(rate * tick), (places + tick) % 7, tick]

    carry = [normal(3, 7), np.int32(RANDOM.integers(0, 7, (3, 5))), np.zeros(3, np.int32)]
    assert_as_in_xla(step, [normal(3)], carry, steps=4)


def test_a_users_own_derivatives_and_double_precision(float64):
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, change: (change,))

    def step(settings, carry, ticks):
        (x,), rate = carry, jax.checkpoint(jnp.sin)(doubled(settings[0]))
        return [jnp.exp(-doubled(x)).at[x.argmax()].add(rate) * jax.nn.relu(x[ticks[0]] + 1)]

    assert_as_in_xla(step, [RANDOM.random(7)], [RANDOM.random((7, 5))], 4, 1e-12)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: jnp.sort(x),
        lambda x: x.astype(jnp.bfloat16).astype(float),
        lambda x: jax.debug.print("{}", x) or x,
        lambda x: (jnp.outer(x, x) @ jnp.outer(x, x))[0],
        lambda x: x.at[3].apply(jnp.sin),
    ],
    ids=["an unknown operation", "an unknown type", "an effect", "a large product", "apply"],
)
def test_other_programs_are_left_to_xla(step):
    with pytest.raises(Unsupported):
        natively(lambda _, x, __: [step(x[0])], [np.zeros(8)], [normal(8, 60)], 1)


def test_an_interface_that_xla_refuses_is_left_to_xla(monkeypatch):
    monkeypatch.setattr(linking, "VERSION", (99, 0))
    with pytest.raises(Unsupported, match="loading it failed"):
        natively(lambda _, x, __: [2 * x[0]], [np.zeros(1)], [normal(1)], 1)


def test_machine_code_is_kept_and_checked(tmp_path, monkeypatch):
    compiled, compile_ = [], linking._compile
    monkeypatch.setattr(linking, "_compile", lambda *given: compiled.append(1) or compile_(*given))
    monkeypatch.setattr(linking, "_cache", lambda: tmp_path)
    for damaged, compilations in (False, 1), (False, 1), (True, 2):
        for path in tmp_path.iterdir() if damaged else ():
            path.write_bytes(path.read_bytes()[:-9])
        linking._object("name", "define void @nothing() { ret void }", True)
        assert len(compiled) == compilations


FEATURES = {"state": normal(7, 3), "policy": normal(7, 3)}
FEATURES |= {role: normal(7, 3, 4) for role in ("q", "ratio", "grad_q", "grad_ratio")}


@pytest.mark.parametrize(
    ("algorithm", "features"),
    [(jo.TwoTimescale(), FEATURES), (jo.DROffPAC(batch_size=20, optimizer="sgd"), {})],
)
def test_a_run_is_the_same_alone_and_in_a_lane_and_close_to_xlas(algorithm, features):
    problem = jo.problems.garnet(7, 3, 2).with_features(**features)
    options = {"steps": 30, "record_every": 30, "evaluate": False, "progress": False}
    alone, together = (
        jo.sweep(algorithm, problem, seeds=n, loop="native", **options).params[0] for n in (1, 8)
    )
    np.testing.assert_array_equal(alone, together)

    source = algorithm.prepare(problem)
    noise = jo.draw_noise(0, 30, algorithm.noise_size(source))
    first = algorithm.init(jax.random.key(0), source)
    last, _ = lax.scan(lambda state, noise: algorithm.step(state, noise, source), first, noise)
    np.testing.assert_allclose(alone, last.params, rtol=1e-4, atol=1e-5)
