"""Repairs for a write that autograd forbids."""

from workbench.findings.context import Context
from workbench.findings.kind import Strategy
from workbench.findings.kinds.refused import copies, updates
from workbench.findings.kinds.refused.find import Refused


def strategies(context: Context, finding: Refused) -> list[Strategy[Refused]]:
    if not finding.writes:
        return []
    on_a_copy: list[Strategy[Refused]] = [copies.without_flag, copies.clone_before_write, copies.clone_the_whole]
    if not finding.is_leaf:
        return on_a_copy
    refusal = finding.refusal
    is_in_forward = context.run.module_depth(refusal.site) > 0
    if refusal.is_parameter or refusal.is_trained:
        if not is_in_forward:
            return [updates.under_no_grad]
        # A forward pass that writes a result into a weight needs the gradient of that result.
        return on_a_copy if refusal.value_has_graph else [*on_a_copy, updates.under_no_grad]
    # Any other leaf is an input, or a buffer for results. Gradients have to flow through what is computed from it.
    if refusal.value_has_graph or is_in_forward:
        return [copies.plain_buffer, *on_a_copy]
    return [updates.under_no_grad, *on_a_copy]
