"""Works out what else follows when a repair stops a graph from being carried."""

from collections.abc import Callable
from dataclasses import replace

from workbench.analysis.edges import Edge
from workbench.analysis.gradient_flow import left_without_gradient, trained_weights
from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.carry import BackwardFinding, Carry, Pattern
from workbench.findings.words import named
from workbench.source import rewrite, variables


def with_effects_of_detaching(context: Context, finding: BackwardFinding, repair: Repair) -> list[Repair]:
    """Return the repair with what it costs, or nothing if the loss would be left without any gradient."""
    run, carry = context.run, finding.carry
    assert carry is not None
    is_cut = _cut_by_detaching(context, carry)
    root = run.root_of(finding.time)
    if root is None or not any(node < 0 for node in run.edges.below_without([root], is_cut)):
        return []
    behind = trained_weights(run).intersection(run.edges.weights_below(edge.producer for edge in carry.crossings))
    if lost := sorted(run.weight_names(left_without_gradient(run, behind, is_cut))):
        repair = replace(repair, stops_learning=lost)
        repair = repair.extended([], f"There is then no gradient at all for {named(lost, 2)}.")
    elif carry.pattern not in (Pattern.STATE, Pattern.EARLY) and (modules := _modules(run.weight_names(behind))):
        verb = "learns" if len(modules) == 1 else "learn"
        repair = repair.extended([], f"{named(modules, 2)} no longer {verb} from the detached values.")
    return [without_retain_graph(context, finding, repair)]


def _cut_by_detaching(context: Context, carry: Carry) -> Callable[[Edge], bool]:
    """Return a test for the edges that would not exist if the carried tensors were detached."""

    def sites_of(edge: Edge) -> tuple[int, int]:
        return context.trace.site_of(edge.consumer), context.trace.site_of(edge.producer)

    if carry.pattern is Pattern.REUSED:  # in every iteration
        producers = {edge.producer for edge in carry.crossings}
        return lambda edge: edge.producer in producers
    if carry.pattern in (Pattern.STORED, Pattern.COLLECTED):  # also what the same lines pass within one iteration
        sites = set(map(sites_of, carry.crossings))
        return lambda edge: sites_of(edge) in sites
    return set(carry.crossings).__contains__


def _modules(weight_names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in sorted(weight_names)))


def without_retain_graph(context: Context, finding: BackwardFinding, repair: Repair) -> Repair:
    """Also remove `retain_graph=True` from the failing backward, unless another backward may still need the graph."""
    trace, carry = context.trace, finding.carry
    call = context.program.location(finding.backward.site)
    if call is None or carry is None:
        return repair
    flag = variables.keyword(call.node, "retain_graph")
    if flag is None or not variables.is_true(flag.value):
        return repair
    backwards_in_loop = [site for site in set(trace.backwards["site"].tolist()) if carry.loop in trace.loops_at(site)]
    runs_in_inner_loop = trace.loops_at(finding.backward.site)[-1:] != (carry.loop,)
    if len(backwards_in_loop) > 1 or (runs_in_inner_loop and carry.pattern is not Pattern.STATE):
        return repair
    removal = rewrite.remove_argument(call.code, call.node, flag)
    return repair.extended([removal], "retain_graph=True is no longer needed.")
