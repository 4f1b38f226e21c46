"""Times `%%gradcheck` and anomaly mode against plain cells, in real kernels, report and explorer included."""

import argparse
import statistics
from itertools import zip_longest

import workloads
from kernel import kernel, machine

ROUNDS = 5
CELLS = {
    "plain": "loop(); wait()",
    "gradcheck": "%%gradcheck --report report\nloop(); wait()",
    "all": "%%gradcheck --all\nloop(); wait()",
    "live": "%%gradcheck --live\nloop(); wait()",
    "anomaly": "with torch.autograd.set_detect_anomaly(True):\n    loop(); wait()",
}


def set_up(name, device):
    wait = "torch.cuda.synchronize" if device.startswith("cuda") else "int"
    return f"loop = None; torch.manual_seed(0); loop = workloads.{name}(device={device!r}); wait = {wait}; _ = gc.collect()"


def ratios(name, device, rounds, variants):
    """The plain run's seconds, and for each variant its ratios to a plain run.

    A shared machine changes speed from second to second. So the two cells run in two kernels that take short turns, and the
    kernels swap roles in each round. Only `%%gradcheck` is timed in every round, and the others once.
    """
    found = {variant: [] for variant in variants}
    plain = []
    turn = 0.1 if device == "cpu" else 3_600  # a GPU would go on working for a kernel that is stopped
    with kernel() as first, kernel() as second:
        for each in (first, second):
            each.run("%%gradcheck\nworkloads.lstm(3)()")  # this pays for the imports
        for variant in ["gradcheck"] * (rounds - 1) + variants:
            first, second = second, first
            for each in (first, second):
                each.run(set_up(name, device))
            runs = first.run_in_turns(CELLS["plain"], turn), second.run_in_turns(CELLS[variant], turn)
            turns = zip_longest(*runs, fillvalue=0)
            plain_seconds, own_seconds = map(max, zip(*turns, strict=True))
            plain.append(plain_seconds)
            found[variant].append(own_seconds / plain_seconds)
            if variant == "gradcheck":
                assert second.value("(report.findings, report._answer.errors)") == "((), [])", (
                    "the recording was not sound"
                )
    return statistics.median(plain), found


def peak_memory(name, device, variant):
    with kernel() as running:
        running.run(set_up(name, device))
        running.run(CELLS[variant])
        return int(running.value("__import__('resource').getrusage(0).ru_maxrss"))


def main():
    names = [workload.__name__ for workload in workloads.ALL]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--also", nargs="*", default=["anomaly"], choices=["anomaly", "all", "live", "memory"])
    arguments = parser.parse_args()
    columns = ["loop", "plain", "`%%gradcheck`", "its range", *arguments.also]
    print(machine(), "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    for name in arguments.workloads:
        timed = [variant for variant in arguments.also if variant in CELLS]
        plain, found = ratios(name, arguments.device, arguments.rounds, ["gradcheck", *timed])
        if "memory" in arguments.also:
            found["memory"] = [
                peak_memory(name, arguments.device, "gradcheck") / peak_memory(name, arguments.device, "plain")
            ]
        ours = found["gradcheck"]
        others = [f"{found[variant][0]:.2f}" for variant in arguments.also]
        cells = [name, f"{plain:.1f} s", f"{statistics.median(ours):.2f}", f"{min(ours):.2f}–{max(ours):.2f}", *others]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
