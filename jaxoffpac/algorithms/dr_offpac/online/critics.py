"""An environment's four critics: networks, unless a setting needs linear ones."""

from typing import cast

import numpy as np

from jaxoffpac.algorithms.dr_offpac import assembly, repairs
from jaxoffpac.algorithms.dr_offpac.critics import LinearCritic, Off, chosen_solver
from jaxoffpac.algorithms.dr_offpac.network_critics import (
    RatioNetwork,
    ValueNetwork,
    network_critic,
)
from jaxoffpac.algorithms.dr_offpac.online.basis import Basis
from jaxoffpac.algorithms.dr_offpac.parts import Critic, Four
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.errors import InputError
from jaxoffpac.models.bases import RandomFourier
from jaxoffpac.models.networks import MLP, Scaling, observation_model
from jaxoffpac.models.pair_models import Linear, Network

NETWORK, FOURIER = MLP((64,)), RandomFourier(64)
# A correction whose critic is off has to learn all of it, and not a small repair.
STAND_INS = {("II", "grad_q"): RatioNetwork, ("III", "grad_ratio"): ValueNetwork}


def online_critics(settings: Settings, inputs: np.ndarray, actions: int | None) -> Four[Critic]:
    """For `inputs` like these, (N, k). Continuous actions are among them, and have no count."""
    linear = [
        f"{name}={getattr(settings, name)!r}"
        for name, value in assembly.NETWORK_SETTINGS.items()
        if getattr(settings, name) != value
    ]

    def critic(role: str) -> Critic:
        if role not in assembly.ESTIMATORS[settings.estimator]:
            return Off()
        if linear:
            return _linear(settings, role, inputs, actions or 1, because=linear[0])
        return _network(settings, role, inputs.shape[1], 1 + (actions or 0))

    critics = Four(*map(critic, Four._fields))
    shared = (settings.q or FOURIER) == (settings.ratio or FOURIER)
    assembly.check_joint(settings, critics, shared)
    return repairs.paired(critics)


def _network(settings: Settings, role: str, inputs: int, outputs: int) -> Critic:
    chosen = NETWORK if getattr(settings, role) is None else getattr(settings, role)
    model = Network(observation_model(chosen, Scaling.identity(inputs), outputs), outputs)
    stand_in = STAND_INS.get((settings.estimator, role))
    critic = stand_in(model, role) if stand_in else network_critic(role, model)
    return critic.replace(solver="online adam")


def _linear(
    settings: Settings, role: str, inputs: np.ndarray, columns: int, because: str
) -> Critic:
    match getattr(settings, role) or FOURIER:
        case RandomFourier() as fourier if settings.whiten:
            solver = chosen_solver(settings.solver, (fourier.count + 1) * columns, stable=False)
            return LinearCritic(cast(Linear, Basis.build(fourier, inputs, columns)), role, solver)
    raise InputError(
        f"{because} needs linear critics. On an environment those are whitened Fourier features, "
        f"so {role} must be a RandomFourier or None, and whiten must be True."
    )
