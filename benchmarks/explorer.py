"""How fast the explorer opens and steps, in real JupyterLab under Chromium."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from kernel import machine

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import lab
from support.cases import read_case

OPEN = """async () => {
    jupyterapp.shell.currentWidget.content.activeCellIndex = 1;
    await jupyterapp.commands.execute("notebook:run-cell").catch(() => null);
    const ended = performance.now();
    while (!document.querySelector(".awb-explorer[data-revision]")) await new Promise(requestAnimationFrame);
    return performance.now() - ended;
}"""
STEP = """async ([root, key]) => {
    const [revision, began] = [root.dataset.revision, performance.now()];
    const control = document.querySelector(".widget-slider .noUi-handle") ?? root;
    control.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    do await new Promise(requestAnimationFrame); while (root.dataset.revision === revision);
    await new Promise(requestAnimationFrame);
    return performance.now() - began;
}"""
COUNT_BYTES = """() => {
    window.received = [];
    jupyterapp.shell.currentWidget.sessionContext.session.kernel.iopubMessage.connect((_, message) =>
        received.push([JSON.stringify(message.content).length, ...(message.buffers ?? []).map((buffer) => buffer.byteLength)]));
}"""


def measure(notebook):
    page = notebook.page
    notebook.run(0)
    page.evaluate(COUNT_BYTES)
    opening = page.evaluate(OPEN)
    sizes = sorted(size for message in json.loads(page.evaluate("JSON.stringify(received)")) for size in message)
    page.wait_for_timeout(1_000)
    steps = [page.evaluate(STEP, [notebook.explorer.element_handle(), key]) for key in ["ArrowLeft", "ArrowRight"] * 8]
    # The largest thing sent is plotly's own script, once for each page.
    return f"{opening / 1000:.1f} s | {statistics.median(steps):.0f} ms | {max(steps):.0f} ms | {sum(sizes[:-1]) / 1e6:.2f} MB"


def main():
    print(machine(), "\n\n| program | opens in | median step | slowest step | output |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as name, lab.jupyterlab(Path(name)) as address, lab.chromium() as browser:
        for case in ("rollout_encoder_buffer", "rainfall_runoff_unit_hydrograph"):
            setup, cell = read_case(case).cells
            cells = [setup.replace("= 12, 2, 2", "= 60, 32, 2") + "\n%load_ext workbench", cell]
            notebook = lab.Notebook(browser, address, Path(name), cells, height=2400)
            print(f"| {case} | {measure(notebook)} |", flush=True)
            notebook.close()


if __name__ == "__main__":
    main()
