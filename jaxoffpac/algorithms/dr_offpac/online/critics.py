"""An environment's four critics: networks, unless a setting needs linear ones."""

from typing import cast

import numpy as np

from jaxoffpac.algorithms.dr_offpac import assembly, repairs
from jaxoffpac.algorithms.dr_offpac.critics import LinearCritic, Off, chosen_solver
from jaxoffpac.algorithms.dr_offpac.network_assembly import critic_model
from jaxoffpac.algorithms.dr_offpac.network_critics import (
    NetworkCritic,
    RatioNetwork,
    ValueNetwork,
    network_critic,
)
from jaxoffpac.algorithms.dr_offpac.online.basis import Basis
from jaxoffpac.algorithms.dr_offpac.parts import Critic, Four
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.algorithms.online.acting import DEFAULT_NETWORK
from jaxoffpac.errors import InputError
from jaxoffpac.models.bases import RandomFourier
from jaxoffpac.models.heads import Gaussian
from jaxoffpac.models.observed_policy import ObservedPolicy
from jaxoffpac.models.pair_models import Linear, SharedHead
from jaxoffpac.problems.environments.walk import Walk

FOURIER = RandomFourier(64)
# A buffer is close to the policy already, and a state that has lost its weight is soon forgotten.
RATIO_CLIP = 2.0
# A correction whose critic is off has to learn all of it, and not a small repair.
STAND_INS = {("II", "grad_q"): RatioNetwork, ("III", "grad_ratio"): ValueNetwork}


def online_critics(
    settings: Settings, policy: ObservedPolicy, walk: Walk, target_step: float
) -> Four[Critic]:
    """`target_step` is the default of that setting."""

    def critic(role: str) -> Critic:
        if role not in assembly.ESTIMATORS[settings.estimator]:
            return Off()
        if because := assembly.needs_linear_critics(settings):
            return _linear(settings, role, policy, walk, because)
        return _network(settings, role, policy, walk).replace(target_step=target_step)

    critics = Four(*map(critic, Four._fields))
    shared = (settings.q or FOURIER) == (settings.ratio or FOURIER)
    assembly.check_joint(settings, critics, shared)
    return repairs.paired(critics)


def _network(settings: Settings, role: str, policy: ObservedPolicy, walk: Walk) -> NetworkCritic:
    """By default the critic of the whole value has a body, and the others share the policy's."""
    stand_in = STAND_INS.get((settings.estimator, role))
    if settings.average_reward and stand_in is RatioNetwork:
        stand_in = None  # A ratio that is off is then 1, and not 0.
    whole_value = role == "q" or stand_in is ValueNetwork
    chosen = getattr(settings, role)
    model = critic_model(chosen, DEFAULT_NETWORK, policy, not whole_value, walk.layout)
    critic = stand_in(model, role) if stand_in else network_critic(role, model)
    slow = isinstance(model, SharedHead) and role in repairs.REPAIRS.values() and not stand_in
    solver = "slow adam" if slow else "online adam"
    if settings.average_reward and whole_value:
        solver = "differential adam"
    return critic.replace(solver=solver, clip=RATIO_CLIP)


def _linear(
    settings: Settings, role: str, policy: ObservedPolicy, walk: Walk, because: str
) -> Critic:
    inputs, columns = policy.scaling(walk.observations), policy.head.outputs
    if isinstance(policy.head, Gaussian):
        inputs, columns = np.c_[inputs, policy.head.standardised(walk.actions)], 1
    fourier = getattr(settings, role) or FOURIER
    if isinstance(fourier, RandomFourier) and settings.whiten:
        solver = chosen_solver(settings.solver, (fourier.count + 1) * columns, stable=False)
        return LinearCritic(cast(Linear, Basis.build(fourier, inputs, columns)), role, solver)
    raise InputError(
        f"{because} needs linear critics. On an environment those are whitened Fourier features, "
        f"so {role} must be a RandomFourier or None, and whiten must be True."
    )
