"""The strategies for each pattern of carrying, best first."""

from workbench.findings.context import Context
from workbench.findings.kind import Strategy
from workbench.findings.shared.carry import caches, constants, resets, reused, state, stored
from workbench.findings.shared.carry.carry import BackwardFinding, Pattern
from workbench.findings.shared.optimizers.next_step import next_steps
from workbench.findings.shared.optimizers.own_weights import only_own_weights
from workbench.source.program import SourceLocation

_STRATEGIES: dict[Pattern, list[Strategy[BackwardFinding]]] = {
    Pattern.STATE: [state.detach_state, state.restart_state],
    Pattern.STORED: [stored.detach_stored],
    Pattern.COLLECTED: [resets.reset, stored.detach_stored],
    Pattern.TOTAL: [resets.reset],
    Pattern.REUSED: [
        caches.without_cache,
        constants.as_new_leaf,
        constants.detach_constant,
        constants.without_a_graph,
        reused.inside_the_loop,
        caches.as_property,
    ],
    Pattern.EARLY: [reused.after_the_step, state.detach_state],
    Pattern.DEFERRED: [],
}


def strategies(context: Context, finding: BackwardFinding) -> list[Strategy[BackwardFinding]]:
    assert finding.carry is not None
    if finding.carry.pattern is Pattern.REUSED and _is_for_one_of_several_models(context, finding):
        return [caches.without_cache, reused.inside_the_loop, only_own_weights]
    return _STRATEGIES[finding.carry.pattern]


def _is_for_one_of_several_models(context: Context, finding: BackwardFinding) -> bool:
    """Return whether the line that stepped one optimizer is about to step another. A detach would cut them all off."""
    if finding.conflicts[0].kind == "freed":
        return False
    step_site = finding.writes[0].site
    backward = context.program.location(finding.backward.site)
    step = context.program.location(step_site)
    if backward is None or step is None or not _are_in_the_same_loop(backward, step):
        return False
    steps = context.run.iterations.steps
    weights_stepped_there = steps[steps["site"] == step_site]["weight"].tolist()
    step_text = step.code.text(step.statement)
    for coming in next_steps(context, finding.backward):
        is_another_model = coming.weights.isdisjoint(weights_stepped_there)
        if is_another_model and coming.optimizer in step_text:
            return True
    return False


def _are_in_the_same_loop(one: SourceLocation, other: SourceLocation) -> bool:
    return one.loops[:1] == other.loops[:1]
