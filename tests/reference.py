"""Dense NumPy versions of what the library computes, and small problems to compare them on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import jaxoffpac as jo
from jaxoffpac.algorithms.dr_offpac.batch import Batch


def random_mdp(seed=0, states=5, actions=2, gamma=0.8, terminal=0, scale=1.0, shift=0.0, skew=8.0):
    random = np.random.default_rng(seed)
    ends = np.arange(states) >= states - terminal
    return jo.FiniteMDP.from_arrays(
        random.dirichlet(np.full(states, 0.4), (states, actions)),
        scale * (shift + random.random((states, actions))),
        random.dirichlet(np.full(states, 3.0)),
        gamma=gamma,
        terminal=ends,
        data=random.dirichlet(np.full(states * actions, skew)).reshape(states, actions),
    )


class Dense:
    """A policy's quantities as vectors and matrices over pairs."""

    def __init__(self, mdp, logits):
        self.mdp, self.logits, self.size = mdp, np.asarray(logits), mdp.data.size
        self.probs, self.d = softmax(self.logits, -1), mdp.data.ravel()
        self.moves = np.zeros((self.size, mdp.shape[0]))
        onward = mdp.probabilities * mdp.gamma * ~mdp.terminated
        np.add.at(self.moves, (mdp.pairs, mdp.next_states), onward)
        self.rewards = np.bincount(mdp.pairs, mdp.probabilities * mdp.rewards, self.size)
        self.c = 1 - self.d @ self.moves.sum(1)
        self.step = (self.moves[..., None] * self.probs).reshape(self.size, self.size)
        self.start = self.c * (mdp.initial[:, None] * self.probs).ravel()
        self.bellman = np.eye(self.size) - self.step
        self.q = np.linalg.solve(self.bellman, self.rewards)
        self.nu = np.linalg.solve(self.bellman.T, self.start)
        self.rho, self.j = self.nu / self.d, self.nu @ self.rewards
        self.log_probs = np.log(self.probs).ravel()

    def derivative(self, name):
        """By central differences; the last axis is the logit."""
        nudges = 1e-5 * np.eye(self.size).reshape(-1, *self.logits.shape)
        up, down = ([Dense(self.mdp, self.logits + h) for h in sign * nudges] for sign in (1, -1))
        slopes = [getattr(a, name) - getattr(b, name) for a, b in zip(up, down, strict=True)]
        return np.moveaxis(np.array(slopes), 0, -1) / 2e-5

    def fit_value(self, x, target, weights=None):
        weighted = x.T * (self.d if weights is None else weights)
        return x @ np.linalg.solve(weighted @ self.bellman @ x, weighted @ target)

    def fit_flow(self, x, source, weights=None):
        weighted = x.T * (self.d if weights is None else weights)
        return x @ np.linalg.solve((weighted @ self.bellman @ x).T, x.T @ source)

    def batch(self):
        """Every outcome with its probability: the library's batch means become expectations."""
        data = self.mdp.transitions()
        return Batch(
            jnp.asarray(self.probs),
            data.pairs,
            data.rewards,
            data.gamma * ~data.terminated,
            data.weights,
            data.next_states,
            np.arange(len(data.initial)),
            self.c * data.initial,
        )


def random_policy(mdp, seed=1):
    return Dense(mdp, 0.5 * np.random.default_rng(seed).normal(size=mdp.shape))


@functools.partial(jax.jit, static_argnames="steps")
def run(algorithm, source, steps):
    """The last state and every step's info, of seed 0 in a plain loop."""
    noise = jo.draw_noise(0, steps, algorithm.noise_size(source))
    first = algorithm.init(jax.random.key(0), source)
    return jax.lax.scan(lambda state, noise: algorithm.step(state, noise, source), first, noise)
