"""How time and memory grow with the size of a run. Each measurement is made in a fresh process."""

import gc
import resource
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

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


def stages(program, size, repeats=3):
    """The least seconds for the plain run, the recorded run, the diagnosis and the drawing."""
    torch.set_num_threads(1)
    rounds = []
    for each in (10, *[size] * repeats):
        gc.collect()
        marks = [time.perf_counter()]
        attempt(program, each)
        marks.append(time.perf_counter())
        with workbench.record() as recording:
            attempt(program, each)
            marks.append(time.perf_counter())
        marks.append(time.perf_counter())
        recording.report._explanation.scene().overview()
        marks.append(time.perf_counter())
        rounds.append([marks[i + 1] - marks[i] for i in range(4)])
    assert bool(recording.report.findings) == (program is not retained)
    return [min(stage) for stage in zip(*rounds[1:], strict=True)]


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


def main():
    print(
        machine(),
        "\n\n| ten times the | plain | recording | diagnosis | drawing | recording / plain |\n" + "|---" * 6 + "|",
    )
    for program, size in ((chain, 100_000), (iterations, 1_000), (parameters, 400), (retained, 150)):
        small, large = apart(stages, program, size), apart(stages, program, 10 * size, 2)
        growth = " | ".join(f"{after / before:.1f}" for before, after in zip(small, large, strict=True))
        print(
            f"| {program.__name__}, from {size:,} | {growth} | {small[1] / small[0]:.1f} → {large[1] / large[0]:.1f} |",
            flush=True,
        )
    for count in (100_000, 200_000):
        print(f"{count:,} iterations raise peak memory by {apart(long_run, count)} MiB", flush=True)
    print(f"{apart(bytes_per_operation):.0f} bytes are held for each operation of the scalar loop")
    with kernel(load=False) as running:
        print(f"Loading the extension after torch takes {running.run('%load_ext workbench') * 1000:.0f} ms")


if __name__ == "__main__":
    main()
