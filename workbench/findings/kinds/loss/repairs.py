"""Suggests an edit where the user's own line shows what to change."""

import ast
from collections.abc import Iterator

from workbench.findings.context import Context
from workbench.findings.kind import Operator
from workbench.findings.repair import Repair
from workbench.findings.shared.symptoms import Noticed
from workbench.source import rewrite, variables


def operators(context: Context, finding: Noticed) -> list[Operator[Noticed]]:
    by_symptom: dict[str, Operator[Noticed]] = {
        "broadcast": same_shape,
        "broadcast_operand": same_shape,
        "softmax_over_batch": across_classes,
    }
    return [by_symptom[finding.symptom.what]] if finding.symptom.what in by_symptom else []


def same_shape(context: Context, finding: Noticed) -> Iterator[Repair]:
    location = context.program.location(finding.symptom.at.site)
    further_axes = finding.symptom.broadcast_shape[2:]
    if set(further_axes) <= {1}:
        call = ".flatten()"
    elif further_axes[0] > 1:  # the lines that follow may need those axes
        call = ".squeeze(1)"
    else:
        return
    match location.node if location else None:
        case ast.BinOp(left=first, right=second) | ast.Call(args=[first, second]) if location:
            replacements = [each for part in (first, second) for each in rewrite.append(location.code, part, call)]
            effect = "Each sample's value then meets only its own counterpart."
            yield Repair("Give both the same shape.", effect, replacements, keeps_gradients=False)


def across_classes(context: Context, finding: Noticed) -> Iterator[Repair]:
    location = context.program.location(finding.symptom.at.site)
    if location is None or not variables.called(location.node).endswith("softmax"):
        return
    given = [*location.node.args, *(keyword.value for keyword in location.node.keywords)]
    for axis in [each for each in given if isinstance(each, ast.Constant) and each.value == 0][:1]:
        effect = "Each sample's probabilities then add up to 1."
        yield Repair("Use axis 1.", effect, [rewrite.replace(location.code, axis, "1")], keeps_gradients=False)
