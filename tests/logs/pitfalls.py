"""Families of logs on which a plain doubly robust estimate is wrong.

Most start from a family of `families`, so their columns are mixed and their effects curved.
"""

import dataclasses
import functools

import numpy as np
import pandas as pd
from scipy import special
from sklearn.ensemble import ExtraTreesRegressor

from tests.logs.families import ACTIONS, COLUMNS, SOUND, UNSOUND, Case, Chances, Customers, Labelled


def censored(frame: pd.DataFrame, chances: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """Episodes of equal length, each cut after a row with that row's chance."""
    last = frame.episode.diff(-1) != 0
    leaves = (rng.random(len(frame)) < chances) & ~last
    before = leaves.groupby(frame.episode).cumsum() - leaves
    return frame.assign(terminated=last, truncated=leaves)[before == 0]


@dataclasses.dataclass(frozen=True)
class Unanswered(Customers):
    """Outcomes are missing more often for those who would do badly, above all after one action."""

    def case(self, seed: int) -> Case:
        case, rng = super().case(seed), np.random.default_rng([self.world, seed, 5])
        rows = case.frame
        outlook = self.means(rows).mean(1)
        logits = -1 - (outlook - outlook.mean()) / outlook.std() + (rows.action == ACTIONS[1])
        seen = rng.random(len(rows)) > 0.8 * special.expit(logits)
        layout = case.layout | {"missing_reward": "at-random"}
        return case._replace(frame=rows.assign(reward=rows.reward.where(seen)), layout=layout)


@dataclasses.dataclass(frozen=True)
class Leaving(Customers):
    """People leave after low rewards. Each has a lasting `luck` that no column shows."""

    luck: float = 0.0

    def case(self, seed: int) -> Case:
        case, rng = super().case(seed), np.random.default_rng([self.world, seed, 5])
        rows = case.frame
        rows["reward"] += self.luck * rng.normal(size=self.episodes)[rows.episode]
        logits = -2 * (rows.reward - rows.reward.mean()) / rows.reward.std() - 1
        logits += rows.action == ACTIONS[0]
        return case._replace(frame=censored(rows, 1.5 / self.horizon * special.expit(logits), rng))


@dataclasses.dataclass(frozen=True)
class LeavingLabelled(Labelled):
    def case(self, seed: int) -> Case:
        case, rng = super().case(seed), np.random.default_rng([self.world, seed, 5])
        rows = case.frame
        chances = 0.5 * special.expit(-2 * rows.reward - rows.state % 3)
        return case._replace(frame=censored(rows, chances, rng))


@dataclasses.dataclass(frozen=True)
class Surveyed(Customers):
    """Rows are sampled by their mood, action and outcome, and have the inverse as a weight."""

    def case(self, seed: int) -> Case:
        case, rng = super().case(seed), np.random.default_rng([self.world, seed, 5])
        rows = case.frame
        logits = rows.mood + (rows.action == ACTIONS[0]) + rows.reward - rows.reward.mean()
        chances = 0.15 + 0.7 * special.expit(logits)
        frame = rows.assign(weight=1 / chances)[rng.random(len(rows)) < chances]
        return case._replace(frame=frame, layout=case.layout | {"weight": "weight"})


@dataclasses.dataclass(frozen=True)
class Confounded(Customers):
    """One more cause of the actions and rewards, spread over rare labels or over weak columns."""

    clinics: int = 0
    symptoms: int = 0

    def case(self, seed: int) -> Case:
        rng, size = np.random.default_rng([self.world, seed, 5]), self.episodes
        if self.clinics:
            clinic = rng.choice(self.clinics, size, p=rng.dirichlet([2] * self.clinics))
            more = pd.DataFrame({"clinic": [f"c{each}" for each in clinic]})
            cause = rng.uniform(-1.7, 1.7, self.clinics)[clinic]
            shift = cause.mean()
        else:
            signs = rng.choice([-1, 1], self.symptoms)
            more = pd.DataFrame(1 * (rng.random((size, self.symptoms)) < 0.3)).add_prefix("has_")
            cause, shift = (more.to_numpy() - 0.3) @ signs / (0.21 * self.symptoms) ** 0.5, 0.0
        rows = self.play(self.logger, size, 1, rng)
        count = len(self._drawn["moves"])
        chances = 0.1 / count + 0.9 * special.softmax(np.outer(cause, np.eye(count)[0]), 1)
        taken = (chances.cumsum(1)[:, :-1] < rng.random((size, 1))).sum(1)
        means = self.means(rows)
        rewards = means[np.arange(size), taken] + cause + rng.normal(size=size)
        frame = rows[COLUMNS].assign(action=ACTIONS[taken], reward=rewards).join(more)
        layout = {"one_step": True, "features": [*COLUMNS, *more]}
        logged = self.true_value(lambda each: np.tile(chances.mean(0), (len(each), 1)), 50_000)
        value = self.true_value(lambda each: self.chances(ACTIONS[:1].repeat(len(each))), 50_000)
        return Case(frame, layout, 1, lambda _: ACTIONS[0], value + shift, logged + shift)


@dataclasses.dataclass(frozen=True)
class Mixed(Customers):
    """Each episode has one of two loggers: one that mostly follows the policy, or mostly not."""

    def logger(self, rows: pd.DataFrame) -> np.ndarray:
        own = self.chances(self.rule(rows))
        others = (1 - own) / (own.shape[1] - 1)
        keen = np.where(rows.episode % 2, 0.9, 0.1)[:, None]
        return keen * own + (1 - keen) * others


@dataclasses.dataclass(frozen=True)
class Habituated(Customers):
    """The first action leaves a fading stock of weariness, which no column shows."""

    def play(
        self, policy: Chances, episodes: int, cut: int, rng: np.random.Generator
    ) -> pd.DataFrame:
        rows = super().play(policy, episodes, cut, rng)
        used = (rows.action == 0).to_numpy().reshape(episodes, -1)
        lags = np.arange(used.shape[1]) - np.arange(used.shape[1])[:, None]
        stock = 0.4 * (used @ np.where(lags > 0, 0.8**lags, 0)).ravel()
        return rows.assign(mean=rows["mean"] - stock, reward=rows.reward - stock)


@dataclasses.dataclass(frozen=True)
class Barred(Customers):
    """The older members never get the policy's action, which would harm them."""

    def _is_barred(self, rows: pd.DataFrame) -> np.ndarray:
        return ((rows.age > 60) & rows.member).to_numpy()[:, None] * self.chances(self.rule(rows))

    def logger(self, rows: pd.DataFrame) -> np.ndarray:
        chances = super().logger(rows) * (1 - self._is_barred(rows))
        return chances / chances.sum(1, keepdims=True)

    def means(self, rows: pd.DataFrame) -> np.ndarray:
        return super().means(rows) - 5 * self._is_barred(rows)


@dataclasses.dataclass(frozen=True)
class Overfitted(Customers):
    """The policy takes the best action by a forest that was fitted to the log itself."""

    def case(self, seed: int) -> Case:
        case, count = super().case(seed), len(self._drawn["moves"])

        def design(rows: pd.DataFrame, actions: np.ndarray) -> np.ndarray:
            return np.column_stack(
                [rows.mood, rows.age, rows.spend.fillna(0), self.chances(actions)]
            )

        forest = ExtraTreesRegressor(20, min_samples_leaf=2, random_state=0)
        forest.fit(design(case.frame, case.frame.action.to_numpy()), case.frame.reward)

        def policy(rows: pd.DataFrame) -> np.ndarray:
            each = (design(rows, np.full(len(rows), action)) for action in ACTIONS[:count])
            return ACTIONS[np.argmax([*map(forest.predict, each)], 0)]

        value = self.true_value(lambda rows: self.chances(policy(rows)), 20_000)
        return case._replace(policy=policy, value=value)


@dataclasses.dataclass(frozen=True)
class Dosed:
    """A continuous dose, whose reward falls in a cusp on both sides of the policy's."""

    world: int = 0
    episodes: int = 2_500
    horizon = 1

    def case(self, seed: int) -> Case:
        slope, sharpness = np.random.default_rng([self.world, 6]).uniform([0.2, 1.5], [0.8, 4])
        rng = np.random.default_rng([self.world, seed, 5])
        weight, age = rng.normal(size=(2, self.episodes))
        miss = rng.uniform(-2, 2, self.episodes)
        reward = np.sin(age) + 3 * np.exp(-sharpness * abs(miss) / 2) + rng.normal(size=len(age))
        columns = {"weight_kg": weight, "age": age, "action": slope * weight + miss}
        layout = {"one_step": True, "features": ["weight_kg", "age"], "continuous_actions": True}
        logged = 3 * (1 - np.exp(-sharpness)) / sharpness
        frame = pd.DataFrame(columns).assign(reward=reward)
        return Case(frame, layout, 1, lambda rows: slope * rows.weight_kg, 3.0, logged)


@dataclasses.dataclass(frozen=True)
class Overheating:
    """Running a machine at every step heats it past all that the log shows, and then it fails."""

    world: int = 0
    episodes: int = 250
    horizon = 24

    def play(self, share: float, count: int, rng: np.random.Generator) -> pd.DataFrame:
        cooling, limit = np.random.default_rng([self.world, 6]).uniform([0.8, 0.8], [0.9, 0.9])
        heat, dials, steps = rng.uniform(0.2, 0.6, count), rng.normal(size=(count, 6)), []
        for _ in range(self.horizon):
            runs = rng.random(count) < share
            reward = runs + 0.3 * dials[:, 0] - 4 * special.expit(40 * (heat - limit))
            columns = {"episode": range(count), "heat": heat, "action": 1 * runs}
            frame = pd.DataFrame(dials).add_prefix("dial_").assign(**columns)
            steps.append(frame.assign(reward=reward + rng.normal(0, 0.5, count)))
            heat = cooling * heat + (1 - cooling) * runs + rng.normal(0, 0.02, count)
            dials = 0.7 * dials + 0.7 * rng.normal(size=dials.shape)
        return pd.concat(steps).sort_values("episode", kind="stable", ignore_index=True)

    @functools.cached_property
    def truths(self) -> list[float]:
        played = (self.play(share, 20_000, np.random.default_rng(0)) for share in (1, 0.45))
        return [each.reward.mean() * self.horizon for each in played]

    def case(self, seed: int) -> Case:
        frame = self.play(0.45, self.episodes, np.random.default_rng([self.world, seed, 5]))
        layout = {"features": ["heat", *frame.filter(like="dial_")]}
        return Case(frame, layout, 1, lambda _: 1, *self.truths)


MENDABLE = {
    "missing outcomes": Unanswered(episodes=3_000),
    "leaving, three steps": Leaving(horizon=3, episodes=1_500),
    "leaving, with lasting luck": Leaving(horizon=6, episodes=800, luck=0.8),
    "leaving, labels": LeavingLabelled(horizon=5, episodes=1_500),
    "sampling weights": Surveyed(episodes=4_000),
    "rare labels": Confounded(episodes=4_000, clinics=500),
    "weak columns": Confounded(symptoms=120),
    "mixed loggers": Mixed(horizon=None, cut=20, episodes=200, gamma=0.8),
    "a cusp in the dose": Dosed(),
}
"""The verdict should be trusted, and right."""
MISLEADING = {
    "carry-over": Habituated(horizon=8, episodes=600),
    "a barred group": Barred(),
    "overheating": Overheating(),
    "an overfitted policy": Overfitted(),
}
"""It should be right or distrusted."""
FAMILIES = SOUND | UNSOUND | MENDABLE | MISLEADING
