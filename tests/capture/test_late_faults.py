"""Each kind of fault is planted at a random late iteration, once or for good, and has to be found with its line."""

import random
import re
import textwrap
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.programs import namespace, recorded

SETUP = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell, self.last = nn.Linear(4, 8), nn.GRUCell(8, 8), nn.Linear(8, 1)
        self.between = {between}
    def forward(self, x, state):
        return self.cell(self.between(self.first(x)), state)
net, rows, kept = Net(), np.random.default_rng(0).random((3, 4), np.float32), []
opt = torch.optim.{optimizer}
"""
BODY = """
x = torch.from_numpy(rows)
<input>
hidden = net(x, state).tanh()
<forward>
loss = net.last(hidden).square().mean()
<loss>
if clears:
    opt.zero_grad()
loss.backward()
<backward>
opt.step()
state = hidden.detach() if detaches else hidden
<end>
"""
START = "state, clears, detaches = torch.zeros(3, 8), True, True\n"
FRAMES = {
    "cell": START + "for step in range(steps):\n{body}",
    "function": "def train():\n    " + START + "    for step in range(steps):\n{deeper}\ntrain()",
    "while": START + "step = -1\nwhile step < steps - 1:\n    step += 1\n{body}",
    "epochs": START + "for epoch in range(steps // 7 + 1):\n    for step in range(7 * epoch, 7 * epoch + 7):\n{deeper}",
}
LAYERS = ["nn.Tanh()", "nn.ReLU(inplace=True)", "nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1))"]
OPTIMIZERS = ["SGD(net.parameters(), lr=0.01)", "Adam(net.parameters())", "AdamW(net.parameters(), foreach=True)"]


class Fault(NamedTuple):
    kind: str
    place: str
    line: str
    cited: str = ""
    """The line that the finding has to cite, if that is not the planted one."""
    can_be_once: bool = True


FAULTS = [
    Fault("stale", "loss", "hidden += 1"),
    Fault("stale", "loss", "hidden[0] = 0"),
    Fault("stale", "loss", "torch.relu_(hidden)"),
    Fault("stale", "loss", "F.relu(hidden, inplace=True)"),
    Fault("stale", "loss", "nn.ReLU(inplace=True)(hidden)"),
    Fault("stale", "loss", "torch.add(x, 1, out=x)"),
    Fault("stale", "loss", "opt.step()"),
    Fault("silent", "loss", "torch.special.expit(hidden.data, out=hidden.data)"),
    Fault("stale", "loss", "net.load_state_dict(net.state_dict())"),
    Fault("silent", "loss", "net.last.weight.data.mul_(0.5)"),
    Fault("silent", "loss", "hidden.data = hidden.data * 2"),
    Fault("silent", "loss", "hidden.detach().numpy()[0] = 5"),
    Fault("silent", "loss", "np.negative(rows, out=rows)", can_be_once=False),
    Fault("freed", "backward", "loss.backward()"),
    Fault("freed", "backward", "detaches = False", cited="state = hidden.detach() if detaches else hidden"),
    Fault("refused", "backward", "net.last.weight -= 0.1"),
    Fault("leak", "end", "kept.append(loss)", can_be_once=False),
    Fault("leak", "end", "kept.append(hidden)", can_be_once=False),
    Fault("leak", "end", "kept.append(net.first(x))", can_be_once=False),
    Fault("cut", "loss", "loss = torch.tensor(loss.item())"),
    Fault("cut", "loss", "loss = loss.detach()"),
    Fault("unzeroed", "loss", "clears = False", cited="opt.step()"),
    Fault("nan", "loss", "loss = loss + (hidden * 0).sqrt().sum()"),
    Fault("nan", "forward", "hidden = torch.log(hidden - 5)"),
    Fault("nan", "loss", "loss = loss + float('nan')"),
    Fault("nan", "input", "rows[0, 0] = np.nan", cited="return self.cell(self.between(self.first(x)), state)"),
    Fault("inference", "input", "with torch.inference_mode(): x = x * 1"),
]


def program(chance, place="", planted=""):
    lines = [planted if line == f"<{place}>" else line for line in BODY.strip().split("\n")]
    body = "\n".join(line for line in lines if not line.startswith("<"))
    frame = FRAMES[chance.choice(list(FRAMES))]
    setup = SETUP.format(between=chance.choice(LAYERS), optimizer=chance.choice(OPTIMIZERS))
    return setup + frame.format(body=textwrap.indent(body, " " * 4), deeper=textwrap.indent(body, " " * 8))


def expect_found(fault, once, chance, earliest):
    at = chance.randrange(earliest, 2 * earliest)
    source = program(chance, fault.place, f"if step {'==' if once else '>='} {at}:\n    {fault.line}")
    report = recorded(source, namespace(np=np, steps=at + 40))
    assert report._explanation.run.notes.rests, source
    assert report.findings, source
    finding = report.findings[0]
    sites = [
        site for site in (finding.saved, finding.origin, finding.backward, *finding.writes, *finding.carried) if site
    ]
    assert finding.kind == fault.kind, source
    assert (fault.cited or fault.line) in [site.code for site in sites], f"{source}\n{report}"
    if fault.kind in ("stale", "silent", "freed"):
        assert finding.saved, f"{source}\n{report}"
    if finding.backward:
        assert dict(finding.backward.counters)["step"] - at in (0, 1), f"{source}\n{report}"
    assert len({each.kind for each in report.findings} - {"stale", "freed"}) <= 1, f"{source}\n{report}"


CASES = [
    pytest.param(fault, once, id=f"{fault.line}, {'once' if once else 'for good'}")
    for fault in FAULTS
    for once in (True, False)
    if fault.can_be_once or not once
]


@pytest.mark.parametrize(("fault", "once"), CASES)
def test_a_fault_that_begins_at_rest_is_found_with_its_line(early_rest, fault, once):
    expect_found(fault, once, random.Random(f"{fault} {once}"), earliest=60)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", {fault.kind: fault for fault in FAULTS}.values(), ids=lambda fault: fault.kind)
def test_it_is_found_after_a_thousand_iterations_under_the_usual_schedule(fault):
    expect_found(fault, fault.can_be_once, random.Random(fault.line), earliest=1_000)


@pytest.mark.parametrize("seed", range(8))
def test_the_same_loops_without_a_fault_rest_and_get_no_finding(early_rest, seed):
    report = recorded(program(random.Random(seed)), namespace(np=np, steps=100))
    assert report.findings == ()
    assert report._explanation.run.was_at_rest(report._explanation.run.trace.backwards["time"][-1])


def test_one_write_through_numpy_at_rest_is_found_between_two_lines(early_rest, monkeypatch):
    monkeypatch.setattr("workbench.capture.live.silent._TRACED_BYTES", 1)
    report = recorded(program(random.Random(0), "loss", "if step == 70:\n    rows[0] = -1"), namespace(np=np, steps=80))
    (finding,) = report.findings
    assert (finding.kind, finding.saved.counters[-1], finding.writes) == ("silent", ("step", 70), ())
    assert "between" in str(report)


def test_a_write_that_was_harmless_for_long_is_named_when_it_becomes_harmful(early_rest):
    source = """
        net, buffer = nn.Linear(2, 1), torch.ones(2)
        def refill():
            buffer.copy_(torch.rand(2))
        for step in range(80):
            refill()
            loss = net(buffer).sum()
            if step == 70:
                refill()
            loss.backward()
    """
    (finding,) = recorded(source).findings
    assert [(site.line, site.iteration) for site in (finding.saved, *finding.writes)] == [(6, 70), (3, 70)]


def test_a_line_that_was_not_watched_is_marked_as_such_and_all_watches_it(early_rest):
    source = program(random.Random(0), "loss", "if step == 70:\n    hidden += 1")
    by_default, with_all = (recorded(source, namespace(np=np, steps=80), all=all) for all in (False, True))
    assert by_default.findings[0].saved.line == with_all.findings[0].saved.line
    assert "line as in an earlier iteration" in str(by_default)
    assert "line as in an earlier iteration" not in str(with_all)


def test_two_lines_that_make_the_same_graph_are_not_taken_for_each_other(early_rest):
    source = """
        w = torch.ones(2, requires_grad=True)
        for step in range(90):
            if step % 3:
                y = w.exp()
            else:
                y = w.exp()
            if step == last:
                y += 1
            y.sum().backward()
    """
    assert [recorded(source, namespace(last=last)).findings[0].saved.line for last in (80, 81)] == [4, 6]


def test_two_such_lines_are_told_apart_when_a_new_line_wakes_the_recorder(early_rest):
    source = """
        net = nn.Linear(2, 1)
        for step in range(200):
            x = torch.ones(2)
            if step % 10:
                y = net(x)
            else:
                y = net(x)
            loss = y.square().sum()
            if step == last:
                x.mul_(2)
            loss.backward()
    """
    reports = [recorded(source, namespace(last=last)) for last in (191, 190)]
    assert all("line as in an earlier iteration" in str(report) for report in reports)
    assert [report.findings[0].saved.line for report in reports] == [5, 7]


@pytest.mark.parametrize(
    ("keeping", "is_leak"),
    [
        ("if step % 20 == 0: kept.append(loss)", True),
        ("if step > 250: kept.append(loss)", True),
        ("total = total + loss", True),
        ("kept = kept[-30:] + [loss]", False),
        ("kept.append(loss)\n                if len(kept) == 50: kept.clear()", False),
        ("kept.append(loss.detach())", False),
    ],
)
def test_what_a_function_keeps_is_a_leak_unless_it_is_let_go(early_rest, keeping, is_leak):
    source = f"""
        net = nn.Linear(2, 1)
        def train():
            kept, total = [], 0
            for step in range(340):
                loss = net(torch.ones(2)).square().sum()
                loss.backward()
                {keeping}
        train()
    """
    assert [finding.kind for finding in recorded(source).findings] == ["leak"] * is_leak


@pytest.mark.parametrize("layer", ["nn.Dropout(0.5)", "nn.LeakyReLU()", "nn.SiLU()"])
def test_a_layer_that_begins_to_work_in_place_is_named(early_rest, layer):
    source = f"""
        w, layer = torch.ones(9, requires_grad=True), {layer}
        for step in range(80):
            layer.inplace = step == 70
            y = w.exp()
            z = layer(y)
            z.sum().backward()
    """
    assert recorded(source).findings[0].writes[0].line == 5


def test_a_call_in_place_that_begins_to_change_something_is_named(early_rest):
    source = """
        w = torch.ones(9, requires_grad=True)
        for step in range(80):
            y = w.exp()
            F.dropout(y.data, training=step == 70, inplace=True)
            y.sum().backward()
    """
    (finding,) = recorded(source).findings
    assert (finding.kind, finding.writes[0].line, finding.writes[0].iteration) == ("silent", 4, 70)


def test_a_write_through_numpy_whose_line_shows_only_the_second_time_tells_of_the_first(early_rest, monkeypatch):
    source = program(random.Random(0), "loss", "if step in (150, 160):\n    rows[0] -= 1")
    monkeypatch.setattr("workbench.capture.live.silent._TRACED_BYTES", 30_000_000)
    report = recorded(source, namespace(np=np, steps=170))
    (finding,) = report.findings
    assert finding.writes[0].counters[-1] == ("step", 160)
    assert re.search(r"wrong before, at .*step 150\.", str(report))


@pytest.mark.parametrize(
    ("condition", "graphs", "when"),
    [
        ("True", "the graph of every iteration", "each iteration"),
        ("step % 5 == 0", "the graphs of many iterations", "step 0–95"),
        ("60 <= step < 80", "the graphs of many iterations", "step 60–79"),
    ],
)
def test_a_leak_says_from_which_iterations_it_is(early_rest, condition, graphs, when):
    report = recorded(f"""
        w, kept = torch.ones((), requires_grad=True), []
        for step in range(100):
            loss = w.exp()
            loss.backward()
            if {condition}:
                kept.append(loss)
    """)
    assert f"keeps {graphs} in memory" in str(report)
    assert f"made  {when}" in str(report)


def test_a_model_that_gets_new_parameters_late_is_said_to_stop_learning(early_rest):
    report = recorded("""
        net = nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(80):
            if step == 60:
                net.load_state_dict({name: each.clone() for name, each in net.state_dict().items()}, assign=True)
            opt.zero_grad()
            net(torch.ones(2)).square().sum().backward()
            opt.step()
    """)
    assert "net stops learning" in str(report)
    assert re.findall(r"(?:reached|step) +step (\d+)", str(report)) == ["60", "79"]


@pytest.mark.parametrize(
    ("clearing", "kinds"),
    [
        ("w.grad.zero_()", []),
        ("w.grad = None", []),
        ("w.grad.numpy()[:] = 0", []),
        ("if step != 70: w.grad.zero_()", ["unzeroed"]),
        ("if step != 70: w.grad = None", ["unzeroed"]),
        ("w.grad.numpy()[0] = 0", ["unzeroed"]),
    ],
)
@pytest.mark.parametrize("update", ["opt.step()", "w.data -= 0.01 * w.grad"])
def test_a_gradient_that_is_left_once_is_found_however_the_others_were_cleared(early_rest, update, clearing, kinds):
    report = recorded(f"""
        w = nn.Parameter(torch.ones(2))
        opt = torch.optim.SGD([w], lr=0.01) if {"opt" in update} else None
        for step in range(80):
            w.square().sum().backward()
            {update}
            {clearing}
    """)
    assert [finding.kind for finding in report.findings] == kinds


def test_a_loss_that_blows_up_in_the_last_iterations_is_seen_as_with_all(early_rest):
    source = """
        w = nn.Parameter(torch.ones(2))
        opt = torch.optim.SGD([w], lr=1e-5)
        for step in range(80):
            opt.param_groups[0]["lr"] = 1e-5 if step < 70 else 0.0009
            opt.zero_grad()
            (70 * w).square().sum().backward()
            opt.step()
    """
    reports = [recorded(source, all=all) for all in (False, True)]
    by_default, with_all = ([each.kind for each in (*report.findings, *report.questions)] for report in reports)
    assert by_default == with_all != []


LOOPS_THAT_BEGIN_WITH_A_NODE = [
    "for step, y in enumerate(w.sigmoid() for _ in range(80)):",
    "for step, y in enumerate(map(lambda _: w[:].sigmoid(), range(80))):",
    "for step in range(80):\n    y = Exp.apply(w)",
]


@pytest.mark.parametrize("header", LOOPS_THAT_BEGIN_WITH_A_NODE)
def test_an_iteration_has_the_nodes_that_were_made_before_its_first_known_line(early_rest, header):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(result := x.exp())
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    source = f"{header}\n    if step == 70:\n        y.mul_(2)\n    y.sum().backward()"
    (finding,) = recorded(source, namespace(Exp=Exp, w=torch.ones(2, requires_grad=True))).findings
    assert (finding.saved.iteration, finding.backward.iteration, finding.carried) == (70, 70, ())


def test_a_method_that_the_program_has_replaced_is_followed_again(early_rest):
    with pytest.MonkeyPatch.context() as patches:
        source = """
            w = torch.ones(2, requires_grad=True)
            for step in range(100):
                if step == 40:
                    replace(torch.Tensor, "mul_", torch.Tensor.mul_)
                y = w.exp()
                y.data.mul_(2 if step == 90 else 1)
                y.sum().backward()
            restore()
        """
        (finding,) = recorded(source, namespace(replace=patches.setattr, restore=patches.undo)).findings
    assert (finding.kind, finding.writes[0].iteration) == ("silent", 90)


@pytest.mark.parametrize("optimizer", ["SGD", "SparseAdam"])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("until", "kinds"), [(80, []), (70, ["unzeroed"])])
def test_a_sparse_gradient_that_is_no_longer_cleared_is_found(early_rest, optimizer, set_to_none, until, kinds):
    report = recorded(f"""
        table = nn.Embedding(5, 2, sparse=True)
        opt = torch.optim.{optimizer}(table.parameters(), lr=0.01)
        for step in range(80):
            if step < {until}:
                opt.zero_grad({set_to_none})
            table(torch.tensor([1, 2])).square().sum().backward()
            opt.step()
    """)
    assert [finding.kind for finding in report.findings] == kinds


def test_an_input_that_lies_where_a_gradient_was_is_not_taken_for_it():
    report = recorded("""
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        opt = torch.optim.SGD(net.parameters(), lr=0.01)
        for step in range(20):
            opt.zero_grad()
            inputs = [torch.randn(6, 4).clamp_(-1, 1) for _ in range(20)]
            net(inputs[0]).square().mean().backward()
            opt.step()
    """)
    assert (report.findings, report.questions) == ((), ())


def test_the_input_of_several_layers_is_not_taken_for_what_one_of_them_changes():
    report = recorded("""
        x, net = torch.ones(2), nn.Sequential(nn.Linear(2, 3), nn.Sigmoid(), nn.ReLU(inplace=True))
        net(x).sum().backward()
    """)
    assert "x" not in report.findings[0].names
    assert "The result of the Sigmoid layer was changed" in str(report)


def test_a_known_branch_that_takes_the_place_of_another_is_not_taken_for_it(early_rest):
    source = """
        w = torch.ones(2, requires_grad=True)
        def second():
            return w.sigmoid()
        for step in range(90):
            if step >= 60:
                y = second()
            else:
                y = w.sigmoid()
            if step < 20:
                second().sum().backward()
            if step == 80:
                y += 1
            y.sum().backward()
    """
    saved = recorded(source).findings[0].saved
    assert saved is None or saved.line == 3


def test_a_nan_loss_under_a_scaler_is_found_though_its_gradients_are_finite(early_rest):
    source = """
        w, scaler, extra = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu"), 0.0
        for step in range(80):
            extra = float("nan") if step == 70 else 0.0
            scaler.scale(w.sum() + extra).backward()
    """
    (finding,) = recorded(source).findings
    assert (finding.kind, finding.backward.iteration) == ("nan", 70)
