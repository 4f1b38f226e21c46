"""The recorder's work and memory grow no faster than the job. Work is counted in function calls, and never timed."""

import cProfile
import gc
import itertools
import pstats
import random
import weakref

import numpy as np
import pytest
import torch
from support.programs import compiled, namespace, only_finding, recorded

import workbench
from workbench.capture import thinning
from workbench.capture.live.memory import geometry_of
from workbench.capture.live.overlaps import OverlapIndex
from workbench.capture.program import stacks

SEQUENCE = """
    w, loss = torch.ones(3, requires_grad=True), 0
    buffer = {buffer}
    with {context}:
        for step in range(size):
            {refill}
            loss = loss + ({operand} * w).sum()
    loss.backward()
"""
HOOKS = "torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)"


def sequence(refill, buffer="torch.ones(3)", context="torch.enable_grad()", operand="buffer"):
    return SEQUENCE.format(refill=refill, buffer=buffer, context=context, operand=operand)


REFILLS = {
    "through data": sequence("buffer.data.fill_(step)"),
    "by replacing data": sequence("buffer.data = torch.full((3,), float(step))"),
    "through numpy": sequence("array.fill(step)", buffer="torch.from_numpy(array := np.ones(3, 'f'))"),
    "handed out each time": sequence("buffer.numpy().fill(step)"),
    "under hooks": sequence("buffer.fill_(step)", context=HOOKS),
    "of a view": sequence("buffer.data.fill_(step)", operand="buffer[:]"),
}
SOUND = {
    "refills that change nothing": sequence("buffer.data.fill_(1)"),
    "rows": sequence("buffer.data[step] = step", buffer="torch.ones(size, 3)", operand="buffer[step]"),
    "columns": sequence("buffer.data[:, step] = step", buffer="torch.ones(3, size)", operand="buffer[:, step]"),
    "unrolled inner loop": """
        fast = torch.ones(3, requires_grad=True) * 1
        for _ in range(size):
            (gradient,) = torch.autograd.grad(fast.tanh().sum(), fast, create_graph=True)
            fast = fast - 0.01 * gradient
        fast.sum().backward()
    """,
    "kept results": """
        w, history = nn.Parameter(torch.ones(2)), []
        for _ in range(size):
            history.append(w.square().detach())
            w.square().sum().backward()
            w.data.mul_(0.5)
    """,
}
TREE = """
    class Tree(nn.Module):
        def __init__(self):
            super().__init__()
            self.join = nn.Linear(4, 2)
        def forward(self, words, faulty):
            if words == 1:
                return torch.ones(2)
            split = shuffler.randrange(1, words)
            left = self(split, faulty)
            right = self(words - split, faulty)
            joined = self.join(torch.cat([left, right])).tanh()
            if faulty and words == 2:
                joined += 1
            return joined
    model = Tree()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(size):
        optimizer.zero_grad()
        model(20, step == faulty_step).sum().backward()
        optimizer.step()
"""


def calls_while_recording(source, size):
    code, scope, profile = compiled(source), namespace(size=size, np=np), cProfile.Profile()
    with workbench.record() as recording, profile:
        exec(code, scope)
    return pstats.Stats(profile).total_calls, recording.report


def notes_of(report):
    return report._explanation.run.notes


@pytest.mark.parametrize("name", REFILLS | SOUND)
def test_five_times_the_steps_take_five_times_the_work(name):
    source = (REFILLS | SOUND)[name]
    calls_while_recording(source, 2)
    small, _ = calls_while_recording(source, 60)
    large, report = calls_while_recording(source, 300)
    assert large < 6 * small
    assert [finding.kind for finding in report.findings] == (["silent"] if name in REFILLS else [])


@pytest.mark.parametrize("name", REFILLS)
def test_every_save_of_a_refilled_buffer_is_found_in_linear_room(name):
    report = recorded(REFILLS[name], namespace(size=200, np=np))
    (finding,) = report.findings
    assert (finding.saved.line, finding.writes[0].line) == (6, 5)
    conflicts = notes_of(report).conflicts
    assert len(conflicts) == 199
    assert sum(len(conflict.changes) for conflict in conflicts) < 10 * 200


@pytest.mark.parametrize("index", ["1", "-2", "1:", "..., 0", "None, 1", "[1]", "torch.tensor(1)", "True", "(1,), 0"])
def test_an_assignment_by_any_index_is_seen_in_the_row_that_it_changes(index):
    finding = only_finding(f"""
        w, buffer = torch.ones(3, requires_grad=True), torch.ones(3, 3)
        y = buffer[1] * w
        buffer.data[{index}] = 5
        y.sum().backward()
    """)
    assert (finding.kind, finding.writes[0].line) == ("silent", 3)


def test_each_save_of_a_long_sequence_lists_the_changes_that_follow_it():
    conflicts = notes_of(recorded(REFILLS["through data"], namespace(size=2_100))).conflicts
    conflicts.sort(key=lambda conflict: conflict.node)
    next_changes = [conflict.changes[0] for conflict in conflicts]
    assert len(set(next_changes)) == 2_099
    for position, conflict in enumerate(conflicts):
        assert conflict.node < conflict.changes[0].time
        assert list(conflict.changes) == next_changes[position : position + 8]


def test_only_the_saves_that_differ_in_the_end_are_conflicts():
    report = recorded(sequence("buffer.data.fill_(step % 3)"), namespace(size=30))
    assert len(notes_of(report).conflicts) == 20


def test_replacing_data_leaves_the_saves_of_views_alone():
    source = sequence("buffer.data = torch.full((3,), float(step))", operand="buffer[:] * w + buffer")
    assert {conflict.slot for conflict in notes_of(recorded(source, namespace(size=5))).conflicts} == {"self"}
    assert len(notes_of(recorded(source, namespace(size=5))).conflicts) == 4


def test_the_index_finds_every_part_that_a_write_touches():
    cells = torch.arange(120).view(4, 5, 6)
    choices = [slice(None), 0, 3, slice(1, 3), slice(None, None, 2)]
    views = [cells[index] for index in itertools.product(choices, repeat=3)] + [cells.view(-1)[28:33]]
    parts = {geometry_of(view): set(view.flatten().tolist()) for view in views}
    index = OverlapIndex()
    for geometry in parts:
        index.add(geometry)
    for written, written_cells in parts.items():
        touched = {geometry for geometry, own_cells in parts.items() if own_cells & written_cells}
        assert touched <= set(index.touched_by(written))
    assert geometry_of(cells[:, 0]) not in index.touched_by(geometry_of(cells[:, 3]))


def test_a_fault_in_an_earlier_inner_step_is_found_by_the_outer_backward():
    finding = only_finding("""
        fast, steps = torch.ones(3, requires_grad=True) * 1, []
        for _ in range(5):
            steps.append(fast.tanh())
            (gradient,) = torch.autograd.grad(steps[-1].sum(), fast, create_graph=True)
            fast = fast - 0.01 * gradient
        steps[1].mul_(2)
        torch.autograd.grad(fast.sum(), steps[0])
    """)
    assert finding.writes[0].line == 6


def trees(size, faulty_step=None):
    return recorded(TREE, namespace(size=size, faulty_step=faulty_step, shuffler=random.Random(0)))


def test_a_recursive_model_stops_adding_sites(monkeypatch):
    monkeypatch.setattr(stacks, "NESTED_FRAMES", 300)
    short, long = trees(20), trees(100)
    assert len(notes_of(long).sites) < 1.2 * len(notes_of(short).sites) < 150
    assert "100 backwards over 100 iterations." in str(long)


@pytest.mark.parametrize("allowance", [0, 300, stacks.NESTED_FRAMES])
def test_a_fault_deep_in_a_recursive_model_is_located(monkeypatch, allowance):
    monkeypatch.setattr(stacks, "NESTED_FRAMES", allowance)
    (finding,) = trees(20, faulty_step=15).findings
    sites = (finding.saved, finding.writes[0], finding.backward)
    assert [(site.line, site.iteration) for site in sites] == [(11, 15), (13, 15), (19, 15)]
    assert finding.names[0] == "joined"


def test_omitted_calls_do_not_hide_a_checkpoint_or_the_outer_variables(monkeypatch):
    monkeypatch.setattr(stacks, "NESTED_FRAMES", 0)
    finding = only_finding("""
        from torch.utils.checkpoint import checkpoint
        def descend(x, scale, depth):
            if depth == 2:
                return checkpoint(descend, x, scale, depth - 1, use_reentrant=False)
            return descend(x, scale, depth - 1) if depth else x * scale
        def train():
            scale = torch.ones(2)
            y = descend(torch.ones(2, requires_grad=True), scale, 5)
            scale += 1
            y.sum().backward()
        train()
    """)
    assert (finding.kind, finding.writes[0].line, finding.names[0]) == ("stale", 9, "scale")


def test_text_that_is_compiled_anew_is_described_once():
    source = """
        w = torch.ones(2, requires_grad=True)
        for _ in range(size):
            exec("for _ in range(12): w.sum().backward()")
    """
    few, many = (notes_of(recorded(source, namespace(size=size), all=True)) for size in (2, 20))
    assert (len(many.sites), len(many.loops)) == (len(few.sites), len(few.loops))


def test_generated_code_and_classes_keep_no_tensor_alive():
    def through_a_class(scale):
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * scale)
            backward = staticmethod(lambda ctx, gradient: gradient * scale)

        Scale.apply(torch.ones(2, requires_grad=True)).sum().backward()

    with workbench.record():
        tensors = [torch.ones(2), torch.ones(2)]
        references = [weakref.ref(tensor) for tensor in tensors]
        through_a_class(tensors.pop())
        eval("x + 1", {"x": tensors.pop()})
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_the_first_values_of_dead_models_are_let_go():
    def copies():
        return sum(type(each) is torch.Tensor and each.shape == (7, 13) for each in gc.get_objects())

    with workbench.record(values=True):
        for _ in range(50):
            net = torch.nn.Linear(13, 7)
            net(torch.ones(13)).sum().backward()
            torch.optim.SGD(net.parameters()).step()
        assert copies() < 10


def test_a_failure_that_is_caught_in_every_iteration_stops_adding_records():
    source = """
        w = torch.ones(2, requires_grad=True)
        for _ in range(size):
            try:
                w.exp().add_(1).sum().backward()
            except RuntimeError:
                pass
    """
    few, many = (notes_of(recorded(source, namespace(size=size))) for size in (120, 240))
    assert (len(many.snapshots), len(many.conflicts)) == (len(few.snapshots), len(few.conflicts))


def test_the_writes_to_short_lived_models_stay_within_the_limit(monkeypatch):
    monkeypatch.setattr(thinning, "THIN_AT", 50_000)
    monkeypatch.setattr(thinning, "LIMIT", 1 << 17)
    report = recorded("""
        for _ in range(1_500):
            net = nn.Linear(2, 1)
            net(torch.ones(2)).backward()
            torch.optim.SGD(net.parameters()).step()
    """)
    assert len(report._explanation.run.trace.writes) < 1_500
    assert "reached its limit" in str(report)
