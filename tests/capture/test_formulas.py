import pytest
import torch
from torch.nn import functional as F

from workbench.capture.live.formulas import readers
from workbench.capture.live.saves import saves_of

CALLS = {
    "mul": (torch.mul, [(3,), (3,)]),
    "div": (torch.div, [(3,), (3,)]),
    "mm": (torch.mm, [(2, 3), (3, 2)]),
    "bmm": (torch.bmm, [(1, 2, 3), (1, 3, 2)]),
    "mv": (torch.mv, [(2, 3), (3,)]),
    "dot": (torch.dot, [(3,), (3,)]),
    "addmm": (torch.addmm, [(2,), (2, 3), (3, 2)]),
    "baddbmm": (torch.baddbmm, [(2,), (1, 2, 3), (1, 3, 2)]),
    "conv": (F.conv1d, [(1, 2, 5), (2, 2, 3), (2,)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [4], w, b), [(2, 4), (4,), (4,)]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 1, w, b), [(2, 4), (4,), (4,)]),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, torch.zeros(2), torch.ones(2), w, b, True), [(5, 2), (2,), (2,)]),
    "max_pool": (lambda x: F.max_pool2d(x, 2), [(1, 4, 4)]),
    "avg_pool": (lambda x: F.avg_pool2d(x, 2), [(1, 4, 4)]),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, 2), [(1, 4, 4)]),
    "nll_loss": (lambda x: F.nll_loss(x, torch.tensor([0, 1])), [(2, 3)]),
    "gather": (lambda x: x.gather(0, torch.tensor([0, 2])), [(3,)]),
    "reflection_pad": (lambda x: F.pad(x, (1, 1), "reflect"), [(1, 1, 4)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_table_says_which_gradients_a_saved_operand_moves(name):
    call, shapes = CALLS[name]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    result = call(*operands)
    upstream, checked = torch.randn_like(result), 0
    for save in saves_of(result.grad_fn):
        if any(save.tensor is operand for operand in operands) or save.slot.startswith("running"):
            before = torch.autograd.grad(result, operands, upstream, retain_graph=True)
            save.tensor.data += torch.rand_like(save.tensor)
            after = torch.autograd.grad(result, operands, upstream, retain_graph=True)
            assert readers(result.grad_fn, save.slot) == [
                i for i in range(len(shapes)) if not before[i].equal(after[i])
            ]
            checked += 1
    assert checked
