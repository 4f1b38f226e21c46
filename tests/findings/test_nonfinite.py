"""NaN in the forward pass, and under a GradScaler."""

import pytest
import torch
from support.programs import namespace, only_finding, recorded

SCALED = """
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters(), fused={fused})
    scaler = torch.amp.GradScaler("cpu", init_scale={scale})
    for step in range({steps}):
        optimizer.zero_grad()
        out = model(torch.ones(4, 3))
        loss = {loss}
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""
ROOT_OF_ZERO = "(out[0] - out[1]).pow(2).sum().sqrt()"


def scaled(loss, steps=3, scale=2.0**16, fused=False):
    return SCALED.format(loss=loss, steps=steps, scale=scale, fused=fused)


@pytest.mark.parametrize("nan", [False, True])
def test_a_nan_that_no_scale_can_cure_is_found_within_a_few_steps(nan):
    finding = only_finding(scaled(ROOT_OF_ZERO), nan=nan)
    assert (finding.kind, finding.saved.code) == ("nan", f"loss = {ROOT_OF_ZERO}")
    assert "GradScaler skips" in finding.cause


def test_in_float16_it_is_found_once_the_scale_has_fallen_in_vain():
    loss = "(out[0] - out[1]).half().pow(2).sum().sqrt().float()"
    assert not recorded(scaled(loss, steps=10)).findings
    assert only_finding(scaled(loss, steps=30)).kind == "nan"


@pytest.mark.parametrize("nan", [False, True])
@pytest.mark.parametrize(
    ("loss", "scale"), [("out.half().float().pow(2).mean()", 2.0**24), ("out.sum() * 99", 2.0**127)]
)
def test_the_overflow_by_which_a_scaler_finds_its_scale_is_no_fault(loss, scale, nan):
    assert not recorded(scaled(loss, steps=15, scale=scale), nan=nan).findings


def test_it_is_found_with_a_fused_optimizer_too_which_skips_its_steps_out_of_sight():
    assert only_finding(scaled(ROOT_OF_ZERO, fused=True)).saved.code == f"loss = {ROOT_OF_ZERO}"


@pytest.mark.parametrize(
    ("lines", "culprit"),
    [
        (["big = (w * 200).exp()", "out = big / big.sum()"], 0),
        (["masked = w + torch.full((2,), -torch.inf)", "out = masked.softmax(0)"], 1),
        (["unused = (w - 5).log()", "out = w * 1", "out /= 0"], 2),
        (["spread = torch.ones(1).std()", "out = w / spread"], 0),
    ],
)
def test_a_loss_is_followed_back_to_the_line_that_spoiled_it(lines, culprit):
    source = "\n".join(["w = torch.ones(2, requires_grad=True)", *lines, "out.square().sum().backward()"])
    assert only_finding(source, nan=True).saved.code == lines[culprit]
    assert "--nan" in str(recorded(source))


def test_a_loss_that_is_nan_is_found_even_if_a_mask_keeps_the_gradients_finite():
    source = "w = torch.ones(2, requires_grad=True)\nw.masked_fill(w > 0, -torch.inf).softmax(0).sum().backward()"
    assert only_finding(source, nan=True).headline.startswith("softmax()")
    assert only_finding(source).headline == "The loss is NaN or infinite, though its gradients are finite."


def test_nan_in_the_data_is_told_by_the_name_of_the_data():
    scope = namespace(prices=torch.tensor([1.0, torch.nan]), w=torch.ones(2, requires_grad=True))
    assert only_finding("(w * prices).sum().backward()", scope, nan=True).headline.startswith("prices holds")
    assert only_finding(
        "(w * prices).sum().backward()", scope | {"w": scope["w"].detach().requires_grad_()}
    ).headline == ("The loss is NaN or infinite, and prices already was.")
