"""DR-Off-PAC with networks against true gradients, and a learned controller against the best."""

import jax

import jaxoffpac as jo
from benchmarks.common import save
from tests.algorithms import exact_gradients as exact

SEEDS, STEPS = range(5), 3_000


def excess_cost(seed: int) -> float:
    algorithm = jo.DROffPAC(policy=jo.MLP(()), action_std=0.5, kl_penalty=0.0)
    data = exact.linear_quadratic_data(seed)
    data = data.replace(initial_policy=algorithm.prepare(data).policy)
    result = jo.sweep(algorithm, data, seeds=[seed], steps=STEPS, progress=False)
    params = jax.tree.map(lambda leaf: leaf[0], result.params)
    return float(exact.policy_cost(data.initial_policy, params, False)) / exact.optimal_cost() - 1


def main() -> None:
    cosines = [exact.linear_quadratic_cosine(seed, STEPS) for seed in SEEDS]
    excess = [excess_cost(seed) for seed in SEEDS]
    errors = [exact.finite_errors(seed, STEPS) for seed in SEEDS]
    results = {
        "linear_quadratic": {"cosine": cosines, "excess_cost": excess},
        "finite_relative_error": {name: [each[name] for each in errors] for name in errors[0]},
    }
    targets = {
        "cosine at least 0.99": min(cosines) >= 0.99,
        "cost within 5% of optimal": max(excess) <= 0.05,
        "exact critics give the true gradient": all(each["exact"] < 1e-4 for each in errors),
        "closer than AC-DC": all(each["weak_q"] < each["weak_q_ac_dc"] for each in errors),
    }
    save("neural_gradients", results, targets)


if __name__ == "__main__":
    main()
