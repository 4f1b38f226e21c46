"""How time and memory grow with the size of a run. Each measurement is made in a fresh process."""

import argparse
import gc
import resource
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from kernel import kernel, machine
from torch import nn

import workbench


def chain(nodes):
    """One long graph, with a conflict at its far end."""
    value = first = torch.ones((), requires_grad=True).exp()
    for _ in range(nodes):
        value = value + 1
    first += 1
    value.backward()


def iterations(count):
    """At the last iteration, backward reaches the graph of the first."""
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), torch.ones(4)
    optimizer, memory = torch.optim.SGD(net.parameters(), lr=1e-6), []
    for step in range(count):
        if step == 0:
            memory.append(net(x))
        loss = net(x) + memory[0] if step == count - 1 else net(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def parameters(count):
    net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count // 2)))
    optimizer, loss = torch.optim.SGD(net.parameters(), lr=1e-6), 0
    for step in range(5):
        loss = net(torch.ones(2)).sum() + (loss if step == 4 else 0)
        loss.backward(retain_graph=True)
        optimizer.step()


def retained(count):
    """Every backward reaches all earlier iterations, so the plain run is quadratic too."""
    weight, state = nn.Parameter(torch.ones(2)), torch.zeros(2)
    for _ in range(count):
        state = (state + weight).tanh()
        state.sum().backward(retain_graph=True)


def attempt(program, size):
    try:
        program(size)
    except RuntimeError as error:
        assert "inplace" in str(error)


def stages(program, size):
    """Seconds for the plain run, the recorded run, the diagnosis and the drawing."""
    gc.collect()
    marks = [time.perf_counter()]
    attempt(program, size)
    marks.append(time.perf_counter())
    with workbench.record() as recording:
        attempt(program, size)
        marks.append(time.perf_counter())
    marks.append(time.perf_counter())
    recording.report._explanation.scene().overview()
    marks.append(time.perf_counter())
    assert bool(recording.report.findings) == (program is not retained)
    return np.diff(marks)


def growth(program, size, rounds=5):
    """The large run stands between ten small ones, so that both see the same changes in the machine's speed."""
    torch.set_num_threads(1)
    stages(program, 10)
    factors = []
    for _ in range(rounds):
        seconds = [stages(program, each) for each in [size] * 5 + [10 * size] + [size] * 5]
        factors.append(seconds.pop(5) / np.mean(seconds, axis=0))
    return np.median(factors, axis=0)


def long_chain(nodes):
    return stages(chain, nodes)[1:].sum()


def long_run(count):
    with workbench.record():
        attempt(iterations, 10)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with workbench.record() as recording:
        attempt(iterations, count)
    (finding,) = recording.report.findings
    assert (finding.saved.iteration, finding.carried[0].iteration, finding.backward.iteration) == (0, 0, count - 1)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024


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


def apart(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_growth():
    print("| ten times the | plain | recording | diagnosis | drawing |", "|---" * 5 + "|", sep="\n")
    for program, size in ((chain, 20_000), (iterations, 500), (parameters, 400), (retained, 100)):
        factors = " | ".join(f"{factor:.1f}" for factor in apart(growth, program, size))
        print(f"| {program.__name__}, from {size:,} | {factors} |", flush=True)
    print(f"A chain of a million nodes is recorded, explained and drawn in {apart(long_chain, 1_000_000):.0f} s")
    with kernel(load=False) as running:
        print(f"Loading the extension after torch takes {running.run('%load_ext workbench') * 1000:.0f} ms")


def memory_growth():
    for count in (100_000, 200_000):
        print(f"{count:,} iterations raise peak memory by {apart(long_run, count)} MiB", flush=True)
    print(f"{apart(bytes_per_operation):.0f} bytes are held for each operation of the scalar loop")


def main():
    parts = {"time": time_growth, "memory": memory_growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    print(machine(), end="\n\n")
    part()


if __name__ == "__main__":
    main()
