"""Families of ordinary logs whose true values are known.

A *world* draws a family's coefficients and shapes, and a seed draws a log from that world.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import jaxoffpac as jo

ACTIONS = np.array(["wait", "email", "call"])
PLANS = np.array(["free", "basic", "plus", "team"])
PLAN_SHARES = 0.4, 0.3, 0.2, 0.1
COLUMNS = ["mood", "spend", "age", "plan", "member"]
TRUTH_EPISODES = 200_000
LONGEST = 60

Chances = Callable[[pd.DataFrame], np.ndarray]


class Case(NamedTuple):
    frame: pd.DataFrame
    layout: dict[str, Any]
    gamma: float
    policy: Any
    value: float
    logged: float


@dataclasses.dataclass(frozen=True)
class Customers:
    """People with numbers, text, a flag and gaps, whose mood the actions move."""

    world: int = 0
    episodes: int = 2_000
    horizon: int | None = 1
    leaving: float = 0.0
    """The typical chance that a step terminates the episode."""
    cut: int = LONGEST
    """Where the log truncates an episode."""
    gamma: float = 1.0
    confounding: float = 0.4
    outcome: str = "normal"
    per_unit: int = 1
    useless: int = 0
    drift: float = 0.0
    propensity: bool = False

    @functools.cached_property
    def _drawn(self) -> dict[str, np.ndarray]:
        rng, count = np.random.default_rng([self.world, 1]), 2 + self.world % 2
        return {
            "level": rng.normal(0, 0.6, 9),
            "effects": rng.normal(0, 0.5, (9, count)) * (rng.random((9, 1)) < 0.5),
            "swayed": rng.normal(0, 0.4, (9, count)),
            "moves": rng.normal(0, 0.5, count),
            "knots": rng.normal(0, 0.5, 3),
            "rule": rng.normal(0, 1, (9, count)),
        }

    def _terms(self, rows: pd.DataFrame) -> np.ndarray:
        """What everything is linear in. The gaps themselves matter, and hide nothing that does."""
        mood, age, knots = (
            rows.mood.to_numpy(),
            (rows.age.to_numpy() - 45) / 15,
            self._drawn["knots"],
        )
        spend = np.nan_to_num(np.log(rows.spend.to_numpy()) - 3)
        curves = np.sin(1.5 * mood + knots[0]), 2.0 * (age > knots[1]) - 1, np.tanh(mood * age)
        labels = rows.plan == PLANS[self.world % 4], rows.member, rows.spend.isna()
        return np.column_stack([np.ones(len(rows)), mood, spend, *curves, *labels]).astype(float)

    def logger(self, rows: pd.DataFrame) -> np.ndarray:
        """Those who would do well anyway get the first action more often."""
        terms, swayed = self._terms(rows), self._drawn["swayed"].copy()
        swayed[:, 0] += self._drawn["level"]
        logits = self.confounding * terms @ swayed
        logits[:, 0] += self.drift * np.linspace(-1, 1, len(rows))
        return 0.85 * special.softmax(logits, 1) + 0.15 / logits.shape[1]

    def rule(self, rows: pd.DataFrame) -> np.ndarray:
        """The policy to be valued."""
        return ACTIONS[np.argmax(self._terms(rows) @ self._drawn["rule"], 1)]

    def means(self, rows: pd.DataFrame) -> np.ndarray:
        """(N, A): the expected rewards."""
        terms = self._terms(rows)
        means = (terms @ self._drawn["level"])[:, None] + terms @ self._drawn["effects"]
        return special.expit(0.5 * means - 5) if self.outcome == "rare" else means

    def play(
        self, policy: Chances, episodes: int, cut: int, rng: np.random.Generator
    ) -> pd.DataFrame:
        units = np.arange(episodes) // self.per_unit
        count = units[-1] + 1
        rows = pd.DataFrame(
            {
                "episode": np.arange(episodes),
                "unit": units,
                "mood": rng.normal(size=episodes),
                "spend": np.where(
                    rng.random(episodes) < 0.1, np.nan, rng.lognormal(3, 1, episodes)
                ),
                "age": rng.uniform(20, 70, count).round()[units],
                "plan": pd.Categorical.from_codes(
                    rng.choice(4, count, p=PLAN_SHARES)[units], PLANS
                ),
                "member": rng.random(episodes) < 0.4,
                "hidden": (self.per_unit > 1) * rng.normal(size=count)[units],
            }
        )
        steps = []
        while len(rows) and len(steps) < min(cut, self.horizon or cut):
            chances, size = policy(rows), len(rows)
            taken = (chances.cumsum(1)[:, :-1] < rng.random((size, 1))).sum(1)
            mean = self.means(rows)[np.arange(size), taken]
            leaving = 2 * self.leaving * special.expit(-rows.mood.to_numpy())
            ended = (rng.random(size) < leaving) | (len(steps) + 1 == self.horizon)
            drift = self.drift * np.linspace(-1, 1, size)
            step = {"step": len(steps), "action": taken, "mean": mean, "terminated": ended}
            step |= {"reward": self._noisy(mean, rng) + rows.hidden + drift}
            steps.append(rows.assign(**step, propensity=chances[np.arange(size), taken]))
            mood = 0.6 * rows.mood + self._drawn["moves"][taken] + rng.normal(0, 0.7, size)
            rows = rows.assign(mood=mood)[~ended]
        return pd.concat(steps).sort_values("episode", kind="stable", ignore_index=True)

    def true_value(self, policy: Chances, episodes: int | None = None) -> float:
        alone = dataclasses.replace(self, per_unit=1)
        episodes = (episodes or TRUTH_EPISODES) // (1 if self.horizon and self.horizon <= 3 else 5)
        played = alone.play(policy, episodes, LONGEST, np.random.default_rng(0))
        return float(played["mean"] @ self.gamma**played.step / episodes)

    def best_value(self, people: int = 3_000) -> float:
        """That of the best policy that also sees the step, by backward induction over the mood."""
        once = dataclasses.replace(self, horizon=1)
        rows = once.play(self.logger, people, 1, np.random.default_rng(0))
        moods = np.linspace(-5, 5, 51)
        means = np.stack([self.means(rows.assign(mood=mood)) for mood in moods], 1)
        gaps = moods - 0.6 * moods[:, None, None] - self._drawn["moves"][:, None]
        moves, values = special.softmax(-(gaps**2) / (2 * 0.7**2), -1), np.zeros((people, 51))
        for _ in range(self.horizon or LONGEST):
            values = np.max(means + self.gamma * np.einsum("man,pn->pma", moves, values), -1)
        starts = special.softmax(-(moods**2) / 2)
        # The logged return of the same people takes most of the sampling error away.
        first = np.stack([self.logger(rows.assign(mood=mood)) for mood in moods], 1)
        logged = np.zeros((people, 51))
        for _ in range(self.horizon or LONGEST):
            logged = np.sum(
                first * (means + self.gamma * np.einsum("man,pn->pma", moves, logged)), -1
            )
        return self.truths[1] + float(np.mean((values - logged) @ starts))

    @property
    def rivals(self) -> dict[str, Any]:
        """Policies to compare: the rule, one that is much like it, and one that is not."""
        return {
            "rule": self.rule,
            "variant": lambda rows: np.where(rows.age > 55, ACTIONS[1], self.rule(rows)),
            "constant": lambda rows: np.full(len(rows), ACTIONS[0]),
        }

    def rival_value(self, name: str) -> float:
        return self.true_value(lambda rows: self.chances(self.rivals[name](rows)))

    def decisions(self, policy: Callable[[pd.DataFrame], np.ndarray]) -> pd.DataFrame:
        """Many logged decisions, each with its `weight` and the policy's true `gain` over it."""
        people = TRUTH_EPISODES // (1 if self.horizon == 1 else 20)
        alone = dataclasses.replace(self, per_unit=1)
        rows = alone.play(self.logger, people, self.cut, np.random.default_rng(0))
        q, moods = self.means(rows), np.linspace(-4, 4, 41)

        def onward(mood: np.ndarray) -> np.ndarray:
            """(n, A, moods): the discounted chance of going on with each mood."""
            gaps = moods - (0.6 * mood[:, None] + self._drawn["moves"])[..., None]
            stays = self.gamma * (1 - 2 * self.leaving * special.expit(-mood))
            return stays[:, None, None] * special.softmax(-(gaps**2) / (2 * 0.7**2), -1)

        if self.horizon != 1:
            grid = [rows[rows.step == 0].assign(mood=mood) for mood in moods]
            means = np.stack([self.means(each) for each in grid], 1)
            taken = np.stack([self.chances(policy(each)) for each in grid], 1)
            values, moves = np.zeros((people, len(moods))), onward(moods)
            for step in range(self.horizon or LONGEST)[::-1]:
                if self.horizon or not step:
                    at = (rows.step == step).to_numpy() | (not self.horizon)
                    ahead = values[rows.episode[at]]
                    q[at] += np.einsum("nam,nm->na", onward(rows.mood[at].to_numpy()), ahead)
                values = np.sum(taken * (means + np.tensordot(values, moves, (1, 2))), -1)
        gains = np.sum((self.chances(policy(rows)) - self.logger(rows)) * q, 1)
        return rows.assign(gain=gains, weight=self.gamma**rows.step / people)

    def chances(self, labels: np.ndarray) -> np.ndarray:
        return 1.0 * (labels[:, None] == ACTIONS[: len(self._drawn["moves"])])

    @functools.cached_property
    def truths(self) -> tuple[float, float]:
        return self.true_value(lambda rows: self.chances(self.rule(rows))), self.true_value(
            self.logger
        )

    def case(self, seed: int) -> Case:
        rng = np.random.default_rng([self.world, seed, 2])
        frame = self.play(self.logger, self.episodes, self.cut, rng)
        frame = frame.assign(action=ACTIONS[frame.action], plan=frame.plan.astype(str))
        noise = pd.DataFrame(rng.normal(size=(len(frame), self.useless))).add_prefix("noise_")
        layout: dict[str, Any] = {"features": [*COLUMNS, *noise]}
        kept = [*COLUMNS, "action", "reward"]
        if self.horizon == 1:
            layout["one_step"] = True
        else:
            kept += ["episode"] if self.horizon else ["episode", "terminated"]
        for name, wanted in (("unit", self.per_unit > 1), ("propensity", self.propensity)):
            if wanted:
                layout[name] = name
                kept.append(name)
        return Case(frame[kept].join(noise), layout, self.gamma, self.rule, *self.truths)

    def _noisy(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.outcome == "rare":
            return 1.0 * (rng.random(len(means)) < means)
        if self.outcome == "normal":
            return means + rng.normal(size=len(means))
        if self.world % 2:
            return means + rng.lognormal(0, 1.5, len(means)) - np.exp(1.5**2 / 2)
        return means + rng.normal(size=len(means)) + 1 - 200 * (rng.random(len(means)) < 0.005)


@dataclasses.dataclass(frozen=True)
class Labelled:
    """A random MDP with one column of labels as its state, and noisy rewards."""

    world: int = 0
    episodes: int = 400
    horizon: int | None = None
    terminal: int = 0
    cut: int = 1_000
    gamma: float = 0.9
    identified: bool = False
    """Whether the episode's name is given as the state."""

    @functools.cached_property
    def problem(self) -> tuple[jo.FiniteMDP, np.ndarray]:
        rng, states = np.random.default_rng([self.world, 3]), 12
        ends = np.arange(states) >= states - self.terminal
        mdp = jo.FiniteMDP.from_arrays(
            rng.dirichlet([0.3] * states, (states, 3)),
            rng.normal(size=(states, 3)),
            ~ends / np.sum(~ends),
            terminal=ends,
            gamma=self.gamma,
        )
        behaviour = 0.7 * rng.dirichlet([1] * 3, states) + 0.1
        return mdp.replace(behaviour=behaviour), np.eye(3)[rng.integers(3, size=states)]

    def true_value(self, probs: np.ndarray) -> float:
        mdp = self.problem[0]
        chances, values = probs.ravel()[mdp.pairs] * mdp.probabilities, np.zeros(len(probs))
        for _ in range(self.horizon or 1_000):
            targets = mdp.rewards + self.gamma * ~mdp.terminated * values[mdp.next_states]
            values = np.bincount(mdp.states, chances * targets, len(values))
        return float(mdp.initial @ values)

    @property
    def rivals(self) -> dict[str, Any]:
        probs, first = self.problem[1], np.eye(3)[0]
        variant = np.where(np.arange(len(probs))[:, None] < 4, np.roll(probs, 1, 1), probs)
        return {"rule": probs, "variant": variant, "constant": np.tile(first, (len(probs), 1))}

    def rival_value(self, name: str) -> float:
        return self.true_value(self.rivals[name])

    def decisions(self, probs: np.ndarray) -> pd.DataFrame:
        """Each state at each step, with its `weight` in the log and the policy's true `gain`."""
        mdp, size = self.problem[0], len(probs)
        discounts, values, gains = self.gamma * ~mdp.terminated, np.zeros(size), []
        for _ in range(self.horizon or 1_000):
            targets = mdp.probabilities * (mdp.rewards + discounts * values[mdp.next_states])
            q = np.bincount(mdp.pairs, targets, probs.size).reshape(probs.shape)
            values = np.sum(probs * q, 1)
            gains.insert(0, values - np.sum(mdp.behaviour * q, 1))
        moves = np.ravel(mdp.behaviour)[mdp.pairs] * mdp.probabilities * discounts
        weights = [np.asarray(mdp.initial)]
        while len(weights) < (self.horizon or self.cut):
            weights.append(np.bincount(mdp.next_states, moves * weights[-1][mdp.states], size))
        columns = {"weight": np.ravel(weights), "gain": np.ravel(gains[: len(weights)])}
        return pd.DataFrame({"state": np.tile(np.arange(size), len(weights)), **columns})

    def case(self, seed: int) -> Case:
        mdp, probs = self.problem
        frame = jo.collect(mdp, self.episodes, seed=seed, max_steps=self.horizon or self.cut)
        frame["reward"] += np.random.default_rng([seed, 4]).normal(size=len(frame))
        frame = (
            frame.drop(columns=["next_state", "truncated", "terminated"]) if self.horizon else frame
        )
        logged = self.true_value(mdp.behaviour)
        if self.identified:
            always = np.tile([1.0, 0, 0], (len(probs), 1))
            rows, layout = frame.drop(columns="state"), {"state": "episode"}
            return Case(rows, layout, self.gamma, lambda _: 0, self.true_value(always), logged)
        return Case(frame, {}, self.gamma, probs, self.true_value(probs), logged)


@dataclasses.dataclass(frozen=True)
class Doubled(Customers):
    """Half of the worlds have each row twice, and the others a third of their rows."""

    def case(self, seed: int) -> Case:
        case = super().case(seed)
        again = case.frame.sample(frac=1 if self.world % 2 else 1 / 3, random_state=seed)
        frame = pd.concat([case.frame, again]).sample(frac=1, random_state=seed, ignore_index=True)
        return case._replace(frame=frame)


SOUND = {
    "one step": Customers(),
    "one step, propensities": Customers(confounding=1.0, propensity=True),
    "three steps": Customers(horizon=3, episodes=1_000, gamma=0.9),
    "three steps, labels": Labelled(horizon=3, episodes=2_000),
    "ten steps": Customers(horizon=10, episodes=400),
    "thirty steps, labels": Labelled(horizon=30, episodes=150, gamma=1.0),
    "episodic": Customers(horizon=None, leaving=0.2, episodes=700, gamma=0.95),
    "episodic, labels": Labelled(terminal=2, episodes=800, gamma=1.0),
    "continuing": Customers(horizon=None, cut=20, episodes=200, gamma=0.8),
    "continuing, labels": Labelled(cut=25, episodes=150),
    "rare outcomes": Customers(outcome="rare", episodes=3_000),
    "heavy tails": Customers(outcome="heavy", episodes=1_000),
    "units": Customers(per_unit=50, episodes=1_000),
    "confounded": Customers(confounding=1.5),
    "useless columns": Customers(useless=40, episodes=1_000),
}
UNSOUND = {
    "drift": Customers(drift=1.0),
    "duplicates": Doubled(episodes=1_000),
    "id as the state": Labelled(horizon=8, episodes=300, identified=True),
}
FAMILIES = SOUND | UNSOUND
