"""A rule for each stage of a trial, by backward induction on the doubly robust scores."""

from jaxoffpac.logs.data.decisions import Decisions
from jaxoffpac.logs.data.encoder import Encoder
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.learning import policy_classes
from jaxoffpac.logs.learning.export import network_policy
from jaxoffpac.logs.learning.policy_iteration import for_ascent, thinned
from jaxoffpac.logs.learning.rules import rules_for
from jaxoffpac.logs.learning.scores import Scores
from jaxoffpac.logs.learning.settings import Learned, Training
from jaxoffpac.logs.nuisance.selection import LearnerChoice, choose_learner
from jaxoffpac.logs.policies.policy import Policy
from jaxoffpac.logs.policies.staged_policy import StagedPolicy
from jaxoffpac.logs.policies.targets import target_by_stage


def learn_stages(decisions: Decisions, wanted: LearnerChoice, settings: Training) -> Learned:
    """Each stage's scores take the later stages' rules to be followed."""
    decisions = thinned(decisions, settings.seed)
    log, learned = decisions.log, dict[int, Learned]()
    rules: dict[int, Policy] = {}
    target = target_by_stage(rules, decisions)
    learner = choose_learner(wanted, decisions, target, settings.critic_steps)
    for number, rows in reversed([*enumerate(log.rows_by_stage())]):
        target = target_by_stage(rules, decisions)
        scores = Scores.of(decisions, target, learner.critics(decisions, target), settings, rows)
        learned[number] = _rule(log.at_stage(number), scores, settings)
        rules[number] = learned[number].policy
    stages, names = (
        [each for _, each in sorted(learned.items())],
        [s.action for s in log.schema.stages],
    )
    headers = map(log.source.header, names) if log.source else names
    return Learned(
        StagedPolicy(log.schema, tuple(each.policy for each in stages), tuple(headers)),
        "rules" if settings.rules else ", then ".join(each.kind for each in stages),
        {name: value for each in stages for name, value in each.used.items()},
        tuple(dict.fromkeys(text for each in stages for text in each.warnings)),
    )


def _rule(stage: Log, scores: Scores, settings: Training) -> Learned:
    if settings.rules:
        return rules_for(stage, scores, settings)
    if not stage.schema.features:
        return rules_for(stage, scores, settings)._replace(kind="constant")
    encoder, ascent = Encoder.of(stage), for_ascent(settings, len(stage))
    inputs = encoder(stage.states)
    fits = policy_classes.network_fits(inputs, scores, ascent, constant_only=False)
    fit = policy_classes.simplest_best([*fits], stage.units)
    assert fit.network
    return Learned(
        network_policy(fit.network, encoder, stage), fit.kind, ascent.only(*policy_classes.SETTINGS)
    )
