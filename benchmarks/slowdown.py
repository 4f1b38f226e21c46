"""Times plain cells, `%%gradcheck` and anomaly mode in turn, in one real kernel, report and explorer included."""

import argparse
import statistics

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
    """The plain run's seconds, and for each variant its ratios to the plain runs on either side of it.

    A shared machine changes speed from second to second. Only `%%gradcheck` is timed in every round, and the others once.
    """
    found = {variant: [] for variant in variants}
    with kernel() as running:
        running.run("%%gradcheck\nworkloads.lstm(3)()")  # this pays for the imports

        def seconds(variant):
            running.run(set_up(name, device))
            return running.run(CELLS[variant])

        plain = [seconds("plain")]
        for variant in ["gradcheck"] * (rounds - 1) + variants:
            own = seconds(variant)
            plain.append(seconds("plain"))
            found[variant].append(own / statistics.mean(plain[-2:]))
        assert running.value("(report.findings, report._answer.errors)") == "((), [])", "the recording was not sound"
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
