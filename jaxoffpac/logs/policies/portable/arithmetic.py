"""From a network's inputs to its outputs, and from those to actions."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxoffpac.logs.labels import Labels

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


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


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
