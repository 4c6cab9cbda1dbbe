"""The settings of `improve`, and what each way of training makes of them."""

import dataclasses
from typing import Literal, NamedTuple, Self

import numpy as np

from jaxoffpac import checks
from jaxoffpac.algorithms.dr_offpac.assembly import ESTIMATORS
from jaxoffpac.errors import InputError
from jaxoffpac.logs.learners.empirical import CRITIC_STEPS
from jaxoffpac.logs.policies.policy import Policy
from jaxoffpac.logs.summary import MIN_COUNT
from jaxoffpac.logs.verdict.report import Setting
from jaxoffpac.models.networks import MLP

ESTIMATING = "holdout", "all_data", "critic_steps", "seed"


@dataclasses.dataclass(frozen=True)
class Training:
    """How `improve` learns and tests a policy."""

    holdout: float = 0.3
    """The share of units or episodes kept from training, to estimate the policy's value."""
    all_data: bool = False
    """Train on every episode, and so report no value."""
    min_count: int = MIN_COUNT
    """The training rows that an action needs, in a table's state or else in all, to be favoured."""
    caution: float = 0.5
    """The standard errors taken off each action's estimated worth during training."""
    hidden: tuple[int, ...] = MLP.hidden
    """The widths of the networks' layers."""
    kl_penalty: float | None = None
    """The cost, in reward per step, of one nat of divergence from the logging policy. Default: 0,
    but a small share of the returns' spread for a network over a long horizon."""
    steps: int | None = None
    """DR-Off-PAC's iterations. Default: 10,000 for a table, up to 3,000 for a network."""
    actor_step: float | None = None
    """Adam's step size. Default: 0.003 for a table, 0.002 to 0.01 for a network."""
    critic_step: float | None = None
    """The step size of DR-Off-PAC's critics. Default: 0.5 for tables, 0.005 for networks."""
    critic_steps: int = CRITIC_STEPS
    """The most iterations that a critic of the final evaluation may take."""
    seed: int = 0
    """Decides which units or episodes are held out, and the mini-batches."""
    estimator: Literal["DR", "I", "II", "III"] = "DR"
    """The critics that training uses: all four; Q and the ratio (AC-DC); Q and its gradient; the
    ratio and its gradient. The report's estimate is doubly robust in each case."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", MLP(self.hidden).hidden)
        if self.estimator not in tuple(ESTIMATORS):
            raise InputError(
                f"estimator is {self.estimator!r:.60}; expected one of {', '.join(ESTIMATORS)}."
            )
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in ("hidden", "estimator") or (value is None and field.default is None):
                continue
            least = int(name in ("min_count", "steps", "critic_steps"))
            if checks.numbers(name, np.array([value]), (1,))[0] < least:
                raise InputError(f"{name} is {value}; it must be {least} or more.")
            if (least or name == "seed") and np.asarray(value).dtype.kind not in "iu":
                raise InputError(f"{name} is {value}; it must be a whole number.")
            object.__setattr__(self, name, np.asarray(value).item())
        if not 0 < self.holdout < 1:
            raise InputError(
                f"holdout is {self.holdout}; it must be between 0 and 1. To hold out nothing, "
                "use --all-data."
            )

    @classmethod
    def of(cls, given: dict[str, Setting]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise InputError(
                f"improve has no setting '{unknown[0]}'. It has {', '.join(names)}; columns are "
                "named in read_log."
            )
        return cls(**given)  # pyright: ignore

    def completed(self, **defaults: float) -> Self:
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)

    def only(self, *names: str) -> dict[str, Setting]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def notes(self, used: dict[str, Setting]) -> list[str]:
        """A note for each setting that was changed and played no part."""
        applies = {*ESTIMATING, *used} - ({"holdout"} if self.all_data else set())
        return [
            f"--{field.name.replace('_', '-')} does not apply here, and was not used."
            for field in dataclasses.fields(self)
            if field.name not in applies and getattr(self, field.name) != field.default
        ]


class Learned(NamedTuple):
    policy: Policy
    kind: str
    """The policy's class."""
    used: dict[str, Setting]
    """The settings that played a part."""
    warnings: tuple[str, ...] = ()
