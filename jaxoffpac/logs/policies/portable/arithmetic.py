"""From a network's inputs to its outputs, and from those to actions."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxoffpac.logs.data.labels import Labels

GOLDEN_RATIO = (1 + 5**0.5) / 2
NEGLIGIBLE_CHANCE = 1e-4
ENOUGH_TO_SHARE = 100

Layer = tuple[np.ndarray, np.ndarray]
"""A kernel and a bias."""


def through_layers(layers: Sequence[Layer], inputs: np.ndarray, slope: float) -> np.ndarray:
    """Each layer but the last is followed by a leaky ReLU with that `slope` below 0."""
    for kernel, bias in layers[:-1]:
        inputs = inputs @ kernel + bias
        inputs = np.maximum(inputs, slope * inputs)
    return inputs @ layers[-1][0] + layers[-1][1]


def softmax(logits: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
    logits = logits if allowed is None else np.where(allowed, logits, -np.inf)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def within(probs: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Each row's probability on its allowed actions alone: in proportion, or else evenly."""
    if allowed is None:
        return probs
    kept = probs * allowed
    kept = np.where(kept.any(1, keepdims=True), kept, allowed)
    return kept * probs.sum(1, keepdims=True) / kept.sum(1, keepdims=True).clip(1e-300)


def due_stages(recorded: np.ndarray) -> np.ndarray:
    """(N,): the stage after each row's last `recorded` action, of (N, stages - 1); from 0."""
    return np.max(recorded * np.arange(1, recorded.shape[1] + 1), 1, initial=0)


def of_stage(arrays: Mapping[str, np.ndarray], number: int) -> dict[str, np.ndarray]:
    """One rule's arrays, from those of all the stages."""
    prefix = f"stage_{number + 1}/"
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def squashed(outputs: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Continuous actions, within their box."""
    return centre + scale * np.tanh(outputs[:, : len(centre)])


def chosen(
    probs: np.ndarray,
    actions: Labels,
    max_share: Mapping[str, float],
    rng: np.random.Generator | None,
) -> np.ndarray:
    """Each row's label: one drawn with `rng`, or else the likeliest.

    Under a budget the likeliest might overspend. So the rows that could go either way take turns,
    starting with the action that has most room. A few rows start at random instead, or else calls
    with one row each would all take the same turn.
    """
    labels = actions.as_actions()
    if rng is not None:
        with np.errstate(divide="ignore"):
            return labels[np.argmax(np.log(probs) + rng.gumbel(size=probs.shape), 1)]
    if not max_share:
        return labels[probs.argmax(1)]
    order = np.argsort([-max_share.get(text, np.inf) for (text,) in actions.texts], kind="stable")
    torn = probs.max(1) < 1 - NEGLIGIBLE_CHANCE
    first = 0 if len(probs) >= ENOUGH_TO_SHARE else np.random.default_rng().random()
    turns = np.where(torn, (first + (np.cumsum(torn) - 1) * GOLDEN_RATIO) % 1, 0.5)
    turns = turns.clip(NEGLIGIBLE_CHANCE)
    return labels[order[np.sum(probs[:, order].cumsum(1)[:, :-1] < turns[:, None], 1)]]
