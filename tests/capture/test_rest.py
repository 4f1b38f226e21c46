"""While the recorder rests, its wires lie on most of torch. They must change nothing, and leave nothing behind."""

import _thread
import copy
import ctypes
import gc
import inspect
import json
import operator
import pickle
import signal
import threading
import types
import warnings
import weakref
from functools import partial, partialmethod, wraps
from unittest import mock

import cloudpickle
import numpy as np
import pytest
import torch
from support.cases import case_names, read_case
from support.programs import compiled, namespace, recorded
from support.releases import need_torchscript
from support.shell import run_cells

from workbench.capture import compat
from workbench.capture.live.young_tensors import YoungTensors
from workbench.capture.recorder import Recorder

pytestmark = pytest.mark.usefixtures("early_rest")

LOOP = """
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(), nn.Linear(4, 1))
    opt, results = torch.optim.Adam(net.parameters()), []
    for step in range(70):
        x = torch.from_numpy(np.ones((2, 3), np.float32)) + torch.randn(2, 3)
        loss = net(x).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step >= 40:
            results.append(at_rest(net, x))
"""


def scope_with(at_rest):
    return namespace(np=np, at_rest=at_rest)


def plain_and_recorded(at_rest):
    """What the function returned in the last 30 iterations, the weights and the random state, without and with the recorder."""
    endings = []
    for run in (lambda source, scope: exec(compiled(source), scope), recorded):
        scope = scope_with(at_rest)
        run(LOOP, scope)
        endings.append((scope["results"], [each.tolist() for each in scope["net"].parameters()], torch.rand(1).item()))
    return endings


def members():
    classes = (torch.Tensor, torch.nn.Module, torch.autograd.graph.saved_tensors_hooks)
    return (
        [dict(vars(each)) for each in classes],
        type(torch),
        type(torch.nn.functional),
        type(torch._VF),
        compat.modes(),
    )


def test_a_settled_loop_runs_without_the_mode_and_all_keeps_it():
    for watches_all, modes in ((False, 0), (True, 1)):
        scope = scope_with(lambda net, x: len(compat.modes()))
        recorded(LOOP, scope, all=watches_all)
        assert set(scope["results"]) == {modes}


def test_the_wires_are_taken_up_again():
    recorded(LOOP, scope_with(lambda net, x: None))
    before = members()
    scope = scope_with(lambda net, x: members() != before)
    recorded(LOOP, scope)
    assert all(scope["results"])
    assert members() == before


class Counting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func in {torch.Tensor.add_, torch.relu_} or super().__torch_function__(func, types, args, kwargs)


def monkeypatched(net, x):
    with mock.patch.object(torch, "tanh", torch.sin), mock.patch.object(torch.Tensor, "cos", torch.Tensor.abs):
        return torch.tanh(x).cos().tolist()


def scripted(net, x):
    need_torchscript()
    return torch.jit.script(torch.nn.Sequential(torch.nn.ReLU(True), torch.nn.Softmax(0)))(x).tolist()


def warning_places(net, x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.add(x, 1, out=torch.ones(1))
        net[0](x).std(dim=(0, 1), correction=99)
    return [(each.filename, each.lineno) for each in caught]


def in_a_thread(net, x):
    found = []
    thread = threading.Thread(target=lambda: found.append(net[0](x).sum().item()), daemon=True)
    thread.start()
    thread.join()
    return found


def wrong_call(net, x):
    with pytest.raises(RuntimeError) as caught:
        x.add_(torch.ones(7))
    return str(caught.value)


AT_REST = {
    "identities": lambda net, x: (torch.relu_ is vars(torch)["relu_"], torch.Tensor.add_, torch.nn.Module.__call__),
    "sequences": lambda net, x: (
        ctypes.pythonapi.PySequence_Check(ctypes.py_object(x)),
        torch.tensor([x[0, 0]]).tolist(),
    ),
    "subclass": lambda net, x: (x.as_subclass(Counting).add_(1), torch.relu_(x.as_subclass(Counting))),
    "copies": lambda net, x: pickle.loads(pickle.dumps(copy.deepcopy(net))).eval()(x).tolist(),
    "pickled module": lambda net, x: pickle.loads(cloudpickle.dumps(torch)) is torch,
    "is a module": lambda net, x: (
        isinstance(torch, types.ModuleType) and "relu" in dir(torch) and not hasattr(torch, "no")
    ),
    "fx": lambda net, x: torch.fx.symbolic_trace(net[0]).code,
    "func": lambda net, x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x).tolist(),
    "derivative": lambda net, x: torch.autograd.grad(net[0](x).sum(), net[0].bias)[0].tolist(),
    "data": lambda net, x: net[0].bias.data.mul_(0.9).tolist(),
    "device": lambda net, x: torch.device("meta").__enter__().__exit__(None, None, None),
    "mock": monkeypatched,
    "script": scripted,
    "warnings": warning_places,
    "thread": in_a_thread,
    "error": wrong_call,
    "compiled": pytest.param(
        lambda net, x: torch.compile(torch.sin, backend="eager")(x).tolist(), marks=pytest.mark.exhaustive
    ),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("at_rest", AT_REST.values(), ids=AT_REST)
def test_what_a_program_does_at_rest_gives_the_same_results(at_rest):
    plain, watched = plain_and_recorded(at_rest)
    assert watched == plain


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", case_names("clean"))
def test_the_correct_cases_end_the_same_and_get_no_finding(name):
    def ending(checked):
        outcome = run_cells(read_case(name).cells, checked)
        tensors = {key: tensor.detach().numpy().tobytes() for key, tensor in outcome.tensors().items()}
        return outcome.error, outcome.findings, tensors, torch.get_rng_state().tolist()

    assert ending(checked=True) == ending(checked=False)


WRAPPED = {
    "a function in Python": (torch.nn.functional, "dropout"),
    "one that hands its work on": (torch.nn.functional, "max_pool1d"),
    "a method in Python": (torch.Tensor, "norm"),
    "a method in C": (torch.Tensor, "square"),
    "an operator": (torch.Tensor, "__add__"),
    "backward": (torch.Tensor, "backward"),
}


@pytest.mark.parametrize("from_step", [0, 50])
@pytest.mark.parametrize("form", ["plain", "wraps", "partialmethod"])
@pytest.mark.parametrize(("owner", "name"), WRAPPED.values(), ids=WRAPPED)
def test_a_wrapper_around_a_function_of_torch_runs_once_for_each_call(owner, name, form, from_step):
    source = f"""
        w = torch.ones(1, 4, requires_grad=True)
        for step in range(60):
            if step == {from_step}:
                wrap()
            (F.max_pool1d(F.dropout(w + w), 2).square().norm()).backward()
        unwrap()
    """

    def gradient(run):
        original = getattr(owner, name)

        def halving(tensor, *args, **kwargs):
            return original(tensor * 0.5, *args, **kwargs)

        with pytest.MonkeyPatch.context() as patches:
            bound = partialmethod(halving) if owner is torch.Tensor else partial(halving)
            wrapper = wraps(original)(halving) if form == "wraps" else {"plain": halving, "partialmethod": bound}[form]
            scope = namespace(wrap=partial(patches.setattr, owner, name, wrapper), unwrap=patches.undo)
            run(source, scope)
        return scope["w"].grad.tolist()

    before = members()
    assert gradient(lambda source, scope: exec(compiled(source), scope)) == gradient(recorded)
    assert members() == before


@pytest.mark.parametrize(
    "call", ["torch.autograd.backward(w.exp())", "torch.autograd.grad(w.exp(), w, create_graph=True)"]
)
def test_a_loop_rests_whichever_function_starts_its_backward(call):
    scope = namespace(modes=compat.modes, seen=[])
    recorded(
        f"w = torch.ones((), requires_grad=True)\nfor _ in range(60):\n    {call}\n    seen += [len(modes())]", scope
    )
    assert set(scope["seen"][30:]) == {0}


def test_tracing_a_model_after_its_training_gives_no_warning_of_ours():
    need_torchscript()
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        report = recorded("net = nn.Linear(2, 1)\nnet(torch.ones(2)).backward()\ntorch.jit.trace(net, torch.ones(2))")
    assert "No autograd fault seen" in str(report)


def test_a_default_device_can_be_unset_after_the_recorder_has_woken_beneath_it():
    source = """
        torch.set_default_device("cpu")
        w = torch.ones(2, requires_grad=True)
        for step in range(61):
            y = w.exp()
            (y[0] if step == 60 else y).sum().backward()
        torch.set_default_device(None)
    """
    assert "No autograd fault" in str(recorded(source, raising=()))


def test_a_recording_within_a_resting_one_is_watched():
    scope = scope_with(
        lambda net, x: recorded("modes = len(torch.overrides._get_current_function_mode_stack())", inner)
    )
    inner = namespace()
    recorded(LOOP.replace("step >= 40", "step == 60"), scope)
    assert inner["modes"] == 1


def test_no_tensor_lives_longer_at_rest():
    inputs = []

    def earlier_are_dead(net, x):
        inputs.append(weakref.ref(x))
        return all(each() is None for each in inputs[:-1])

    scope = scope_with(earlier_are_dead)
    gc.disable()
    try:
        recorded(LOOP, scope)
    finally:
        gc.enable()
    assert all(scope["results"])


@pytest.mark.parametrize("generation", range(3))
def test_a_graph_is_found_after_the_collector_has_moved_it_on(generation):
    source = """
        w = torch.ones(2, requires_grad=True)
        for step in range(60):
            y = w.exp()
            if step == 50:
                gc.collect(generation)
                y.data.mul_(2)
            y.sum().backward()
    """
    (finding,) = recorded(source, namespace(gc=gc, generation=generation)).findings
    assert (finding.kind, finding.saved.line, finding.writes[0].line) == ("silent", 3, 6)


def test_a_graph_is_found_even_if_the_collector_runs_during_the_search():
    w = torch.ones((), requires_grad=True)
    for allocations_left in range(40):
        gc.collect(0)
        young_tensors = YoungTensors()
        result = w.exp()
        filler = [set() for _ in range(gc.get_threshold()[0] - gc.get_count()[0] - allocations_left)]
        found = young_tensors.with_new_graphs(exactly=True)
        assert any(each is result for each in found)
        filler.clear()


@pytest.mark.parametrize(("owner", "name"), [(torch.nn.Module, "__call__"), (torch.Tensor, "backward")])
def test_a_method_can_be_taken_from_its_class_and_mocked(owner, name):
    def calls(net, x):
        with mock.patch.object(owner, name, autospec=True, side_effect=vars(owner)[name]) as mocked:
            net(x).sum().backward()
        return mocked.call_count, inspect.isfunction(vars(owner)[name]), x.backward.__name__

    plain, checked = plain_and_recorded(calls)
    assert plain == checked


def test_a_method_that_was_added_and_removed_does_not_stop_a_later_recording():
    with mock.patch.object(torch.Tensor, "twice", lambda tensor: tensor * 2, create=True):
        recorded(LOOP, scope_with(lambda net, x: x.twice()))
    assert "No autograd fault seen" in str(recorded(LOOP, scope_with(lambda net, x: None)))


def test_an_interrupt_does_not_land_where_torch_looks_a_method_up_on_the_class():
    """Torch drops any error of that lookup, and then fails an assertion of its own."""

    def interrupted_in(net, x):
        steps = [_thread.interrupt_main, partial(getattr, torch.Tensor, "add"), partial(getattr, torch.Tensor, "data")]
        with pytest.raises(KeyboardInterrupt) as caught:
            list(map(operator.call, steps))
        return caught.traceback[-1].name, Recorder.running is not None

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        scope = scope_with(interrupted_in)
        recorded(LOOP, scope)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert set(scope["results"]) == {("interrupted_in", True)}


def test_the_all_clear_says_what_it_covers(tmp_path):
    scope = scope_with(lambda net, x: len(compat.modes()))
    report = recorded(LOOP.replace("step >= 40", "True"), scope)
    report.to_json(tmp_path / "report.json")
    coverage = {each["check"]: each for each in json.loads((tmp_path / "report.json").read_text())["coverage"]}
    watched = 1 + sum(scope["results"])  # the mode that is on after one backward watches the next iteration
    assert coverage.pop("lines")["iterations"] == [[0, watched - 1]]
    assert "begins late" in coverage.pop("checkup")["not_checked"][0]
    assert [(each["iterations"], each["not_checked"]) for each in coverage.values()] == [([[0, 69]], [])] * 5
    assert f"Each call to torch was watched in {watched} iterations" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("source", "admission"),
    [
        ("torch.ones(1) + 1", "No backward ran"),
        ("torch.func.grad(torch.sin)(torch.ones(()))", "Not checked: NaN inside torch.func"),
        (
            "thread = threading.Thread(target=torch.ones(1, requires_grad=True).exp().backward, daemon=True)\n"
            "thread.start()\nthread.join()",
            "a thread that was not watched",
        ),
    ],
)
def test_the_all_clear_admits_what_was_not_checked(source, admission):
    assert admission in " ".join(str(recorded(source, namespace(threading=threading))).split())
