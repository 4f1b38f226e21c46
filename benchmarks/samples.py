"""Runs PyTorch's own operator and module samples plain and recorded: the results must be equal, with no finding."""

import argparse
import contextlib
import itertools
import sys
import warnings
from collections import Counter
from functools import partial

import torch
from torch.testing._internal import common_methods_invocations, common_modules
from torch.utils._pytree import tree_leaves

import workbench


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def operator_call(op, index, in_place):
    sample = next(itertools.islice(op.sample_inputs("cpu", torch.float32, requires_grad=True), index, None))
    leaves = tensors([sample.input, sample.args, sample.kwargs])
    if in_place:
        return op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs), leaves
    return op(sample.input, *sample.args, **sample.kwargs), leaves


def module_call(info, index):
    sample = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)[index]
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    given = sample.forward_input
    return module(*given.args, **given.kwargs), [*module.parameters(), *tensors([given.args, given.kwargs])]


def outcome(call, watch):
    """The bits of the results, the gradients and the random state, or the error; and whether all is finite."""
    torch.manual_seed(0)
    try:
        with watch:
            result, leaves = call()
            outputs = [tensor.to_dense() for tensor in tensors(result)]
            if needed := [output.abs().sum() for output in outputs if output.requires_grad]:
                sum(needed).backward()
    except Exception as error:
        return type(error).__name__, False
    gradients = [leaf.grad.to_dense() for leaf in leaves if leaf.is_leaf and leaf.grad is not None]
    values = [tensor.detach() for tensor in (*outputs, *gradients)]
    bits = [tensor.to(torch.complex128).numpy(force=True).tobytes() for tensor in values]
    return (bits, torch.get_rng_state().numpy().tobytes()), all(gradient.isfinite().all() for gradient in gradients)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2, help="how many of each operator's and module's samples")
    indexes = range(parser.parse_args().samples)
    warnings.simplefilter("ignore")
    operators = [
        op
        for op in common_methods_invocations.op_db
        if op.supports_autograd and torch.float32 in op.supported_dtypes("cpu")
    ]
    calls = [(op.name, partial(operator_call, op, i, False)) for op in operators for i in indexes]
    calls += [
        (f"{op.name}_", partial(operator_call, op, i, True)) for op in operators if op.inplace_variant for i in indexes
    ]
    calls += [(info.name, partial(module_call, info, i)) for info in common_modules.module_db for i in indexes]
    counts = Counter()
    for name, call in calls:
        plain, finite = outcome(call, contextlib.nullcontext())
        if isinstance(plain, str) or outcome(call, contextlib.nullcontext())[0] != plain:
            counts["left out: no such sample, or the plain run raises or does not repeat"] += 1
            continue
        recorded, _ = outcome(call, recording := workbench.record())
        findings = [finding for finding in recording.report.findings if finite or finding.kind != "nan"]
        verdict = "different" if recorded != plain else "false alarm" if findings else "equal, with no false alarm"
        verdict = "error of our own" if recording.report._answer.errors else verdict
        counts[verdict] += 1
        if not verdict.startswith("equal"):
            print(f"{name}: {verdict}\n{recording.report}\n", flush=True)
    print(f"torch {torch.__version__}:", dict(counts))
    return any(counts[bad] for bad in ("different", "false alarm", "error of our own"))


if __name__ == "__main__":
    sys.exit(main())
