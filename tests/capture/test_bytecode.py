"""Loops and their variables are read from bytecode, which every release of Python lays out differently."""

import dis
import textwrap

import pytest

from workbench.capture.program.bytecode import Bytecode

SOURCES = {
    "for i, (x, y) in data:\n    train()": ["i"],
    "for x in data:\n    train()\n    step += 1": ["x", "step"],
    "while step < 9:\n    step = step + 2\n    train()": ["step"],
    "for i in data:\n    for i in data:\n        train()": [None, "i"],
    "for i in data:\n    try:\n        x = 1\n    except KeyError:\n        train()\n    y = 2": ["i"],
    "try:\n    load()\nexcept OSError:\n    for i in data:\n        train()": ["i"],
    "try:\n    load()\nexcept OSError:\n    while step < 9:\n        train()\n        step += 1": ["step"],
    "for epoch in data:\n    try:\n        load()\n    except OSError:\n        for i in data:\n            train()": [
        "epoch",
        "i",
    ],
}


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_the_loops_around_a_call_have_these_variables(source, in_function):
    code = compile(f"def main(step):\n{textwrap.indent(source, '    ')}" if in_function else source, "<test>", "exec")
    if in_function:
        code = next(constant for constant in code.co_consts if hasattr(constant, "co_code"))
    bytecode = Bytecode(code)
    call = next(each.offset for each in dis.get_instructions(code) if each.argval == "train")
    found = [[counter.name for counter in bytecode.counters(span)] or [None] for span in bytecode.loops_around(call)]
    assert [name for names in found for name in names] == SOURCES[source]


def test_an_await_is_no_loop():
    async def job():
        await job()
        print()

    bytecode = Bytecode(job.__code__)
    assert not any(bytecode.loops_around(each.offset) for each in dis.get_instructions(job))
