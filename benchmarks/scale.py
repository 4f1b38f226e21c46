"""How time and memory grow with the size of a run. Each measurement is made in a fresh process."""

import argparse
import gc
import resource
import time
import tracemalloc
from multiprocessing import get_context

import numpy as np
import shapes
import torch
from kernel import kernel, machine

import workbench
from workbench.explorer.scene import Scene

_FIRST_CELLS = 25
"""These run before anything is measured, so that the imports are over and the most explorers are open."""
_CELLS = {
    "healthy": (
        "for step in range(5):\n"
        "    optimizer.zero_grad()\n"
        "    loss = net(torch.ones(4)).sum() * {number}\n"
        "    loss.backward()\n"
        "    optimizer.step()\n"
    ),
    "faulty": "y = net(torch.ones(4)).exp()\ny.data += {number} + 1\ny.sum().backward()\n",
}


def attempt(program, size):
    try:
        program(size)
    except RuntimeError as error:
        assert "inplace" in str(error) or "a second time" in str(error)


def stages(shape, size):
    """Return the CPU seconds of the plain run, the recorded run, the diagnosis and the drawing."""
    gc.collect()
    marks = [time.process_time()]
    attempt(shape.program, size)
    marks.append(time.process_time())
    with workbench.record(values=shape.values) as recording:
        attempt(shape.program, size)
        marks.append(time.process_time())
    marks.append(time.process_time())
    Scene(recording.report._explanation).overview()
    marks.append(time.process_time())
    assert bool(recording.report.findings) == shape.has_fault
    return np.diff(marks)


def warm_up(shape):
    """Get the imports over with, and hide what they made from the garbage collector."""
    torch.set_num_threads(1)
    stages(shape, 10)
    gc.freeze()


def growth(shape, rounds):
    """Return how much longer each stage takes at ten times the size.

    The large run stands between small ones, so that both see the same changes in the machine's speed.
    """
    warm_up(shape)
    factors = []
    for _ in range(rounds):
        before, large, after = (stages(shape, size) for size in (shape.size, 10 * shape.size, shape.size))
        factors.append(large / np.mean([before, after], axis=0))
    return np.median(factors, axis=0)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def extra_memory(shape, size):
    """Return the MiB by which recording and diagnosis raise the peak above that of the plain run."""
    warm_up(shape)
    attempt(shape.program, size)
    plain = peak_mib()
    with workbench.record(values=shape.values):
        attempt(shape.program, size)
    return peak_mib() - plain


def long_chain(nodes):
    return stages(shapes.Shape(shapes.chain, nodes, has_fault=True), nodes)[1:].sum()


def long_run(count):
    with workbench.record():
        attempt(shapes.iterations, 10)
    before = peak_mib()
    with workbench.record() as recording:
        attempt(shapes.iterations, count)
    (finding,) = recording.report.findings
    assert (finding.saved.iteration, finding.carried[0].iteration, finding.backward.iteration) == (0, 0, count - 1)
    return peak_mib() - before


def bytes_per_operation():
    import workloads

    loop = workloads.scalar(catchments=8)
    with workbench.record():
        workloads.scalar(days=2, catchments=1)()
    with workbench.record() as recording:
        tracemalloc.start()
        loop()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return held / recording.report._explanation.run.notes.node_count


def kept_by_cells(body, is_checked, count):
    """Return by how many MiB a kernel grows over some different cells, and over as many again."""
    magic = "%%gradcheck\n" if is_checked else ""
    with kernel() as running:
        running.run(
            "import psutil\nnet = torch.nn.Linear(4, 1)\noptimizer = torch.optim.SGD(net.parameters(), lr=0.01)"
        )
        sizes = []
        for numbers in np.split(np.arange(_FIRST_CELLS + 2 * count), [_FIRST_CELLS, _FIRST_CELLS + count]):
            for number in numbers:
                running.run(magic + body.format(number=number))
            running.run("gc.collect()")
            sizes.append(int(running.value("psutil.Process().memory_info().rss")) / 2**20)
    return np.diff(sizes)


def apart(function, *arguments):
    """Call a function in a fresh process, which is forked from one that has only imported torch."""
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "workbench"])
    with context.Pool(1) as pool:
        return pool.apply(function, arguments)


def measure_shapes(names, rounds):
    columns = ["shape", "size", "plain", "recording", "diagnosis", "drawing", "MiB", "MiB at ten times"]
    print(f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    for shape in shapes.ALL:
        name = shape.program.__name__
        if names and name not in names:
            continue
        factors = [f"{factor:.1f}" for factor in apart(growth, shape, rounds)]
        memory = [f"{apart(extra_memory, shape, size):.0f}" for size in (shape.size, 10 * shape.size)]
        print(f"| {name.replace('_', ' ')} | {shape.size:,} | {' | '.join(factors + memory)} |", flush=True)


def measure_long_runs():
    print(f"A chain of a million nodes is recorded, explained and drawn in {apart(long_chain, 1_000_000):.0f} s")
    with kernel(load=False) as running:
        print(f"Loading the extension after torch takes {running.run('%load_ext workbench') * 1000:.0f} ms")
    for count in (100_000, 200_000):
        print(f"{count:,} iterations raise peak memory by {apart(long_run, count):.0f} MiB", flush=True)
    print(f"{apart(bytes_per_operation):.0f} bytes are held for each operation of the scalar loop")


def measure_cells(count):
    columns = ["cells", f"MiB for {count}", f"for {count} more", "the same without %%gradcheck", "and for those more"]
    print(f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    for name, body in _CELLS.items():
        sizes = [*kept_by_cells(body, True, count), *kept_by_cells(body, False, count)]
        print(f"| {name} | {' | '.join(f'{size:.1f}' for size in sizes)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    each = parts.add_parser("shapes", help="run each shape of program at one and at ten times its size")
    each.add_argument("names", nargs="*", metavar="SHAPE", help="functions of shapes.py; all by default")
    each.add_argument("--rounds", type=int, default=3)
    parts.add_parser("long", help="make a few very long runs")
    cells = parts.add_parser("cells", help="run many checked cells in one kernel, and see what memory stays")
    cells.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    known = [shape.program.__name__ for shape in shapes.ALL]
    for name in getattr(arguments, "names", ()):
        if name not in known:
            parser.error(f"there is no shape {name}; choose from {', '.join(known)}")
    print(machine(), end="\n\n")
    if arguments.part == "shapes":
        measure_shapes(arguments.names, arguments.rounds)
    elif arguments.part == "cells":
        measure_cells(arguments.count)
    else:
        measure_long_runs()


if __name__ == "__main__":
    main()
