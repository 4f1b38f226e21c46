"""PyTorch is the oracle: its own errors for what it checks, and a run that copies every save for what it does not."""

import re

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.programs import compiled, namespace, recorded

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
START = """w = nn.Parameter(torch.rand(2, 2) + 0.5)
opt = torch.optim.SGD([w], lr=0.1, fused={fused})
w.grad = torch.ones(2, 2)
t0, t1, t2 = w * 2, torch.rand(2, 2) + 0.5, w.sin()
"""
COMPUTE = [
    "{n} = {a}.sin()",
    "{n} = {a}.tanh()",
    "{n} = {a} * {b}",
    "{n} = {a} @ {b}",
    "{n} = {a} + {b}",
    "{n} = {a} * w",
]
VIEWS = ["{n} = {a}.t()", "{n} = {a}.view_as({a})", "{n} = {a}.detach()"]
WRITES = [
    "{a}.add_(0.5)",
    "{a}.mul_({b})",
    "{a}[0] = {b}[1] + 1",
    "{a}[0].tanh_()",
    "{a}[:, 0] *= {b}[:, 1]",
    "opt.step()",
]
WRITES += ["with torch.no_grad(): {a}.mul_(0.5)"]
BACKWARDS = ["({a} + w).sum().backward()", "({a} + w).sum().backward(retain_graph=True)"]
BACKWARDS += ["torch.autograd.grad(({a} + w).sum(), w, retain_graph=True)"]
SILENT = [
    "{a}.data.mul_(0.7)",
    "{a}.data[0] += 0.3",
    "{a}.detach().numpy()[1] += 0.3",
    "{a}.data.mul_(1)",
    "opt.step()",
]
SILENT += ["w.data.add_(0.3)", "w.data = w.data * 0.7"]


@st.composite
def programs(draw, forms):
    lines, names = [], ["t0", "t1", "t2"]
    for form in draw(st.lists(st.sampled_from(forms), min_size=4, max_size=12)):
        a, b = (draw(st.sampled_from(names[::-1])) for _ in range(2))
        lines.append(form.format(n=f"t{len(names)}", a=a, b=b))
        names += [f"t{len(names)}"] * ("{n}" in form)
    return "\n".join([*lines, f"({' + '.join(names)}).sum().backward()"])


def plain_error(source):
    try:
        exec(compiled(source), namespace())
    except RuntimeError as error:
        return str(error)
    return ""


@SEEDED
@given(programs(COMPUTE * 2 + VIEWS + WRITES + BACKWARDS))
def test_conflicts_agree_with_pytorch(body):
    source = START.format(fused=False) + body
    error, findings = plain_error(source), recorded(source).findings
    expected = "stale" if "by an inplace" in error else "freed" if "a second time" in error else None
    assert (findings[0].kind if findings else None) == expected
    if expected == "stale":
        now, then = map(int, re.search(r"is at version (\d+); expected version (\d+)", error).groups())
        assert (findings[0].saved_version, findings[0].version) == (then, now)
        assert findings[0].saved.line <= findings[0].writes[0].line < findings[0].backward.line


@SEEDED
@given(programs(COMPUTE * 2 + VIEWS[:2] + SILENT))
def test_silent_findings_agree_with_a_run_that_copies_everything(body):
    source = START.format(fused=True) + body
    scope = namespace()
    findings = recorded(source, scope).findings
    true_gradient, has_read_changed_values = with_copies(source)
    # Changed values can leave the gradient as it is, as when tanh has saturated. So each direction has its own oracle.
    if not torch.equal(scope["w"].grad, true_gradient):
        assert findings
    if findings:
        assert has_read_changed_values
        assert (findings[0].kind, findings[0].affected) == ("silent", ("w",))


def with_copies(source):
    """Return the gradient when backward gets a copy of each save, and whether any original differed from its copy by then."""
    differences = []

    def unpack(pair):
        original, copy = pair
        differences.append(not torch.equal(original, copy))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(lambda saved: (saved, saved.detach().clone()), unpack):
        exec(compiled(source), scope := namespace())
    return scope["w"].grad, any(differences)
