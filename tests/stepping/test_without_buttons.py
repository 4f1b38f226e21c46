"""A live run where no press can arrive: in a bare kernel, and on the command line."""

from support.commands import workbench
from support.kernel import running_kernel

UNZEROED = """import sys, time, torch
from pathlib import Path
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(STEPS):
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()
"""


def test_the_view_updates_in_place_and_says_how_to_pause(tmp_path):
    code = UNZEROED.replace("STEPS", "600") + "    time.sleep(0.1)\n    if Path('seen').exists():\n        break"
    wanted = ("Running step", "awb-headline", "image/svg+xml", "--prompt")
    updates = []

    def hear(message):
        if message["msg_type"] == "update_display_data":
            updates.append(message["content"]["data"].get("text/html", ""))
            if all(part in updates[-1] for part in wanted):
                (tmp_path / "seen").touch()

    with running_kernel(tmp_path) as kernel:
        kernel.run("%load_ext workbench")
        reply = kernel.run(f"%%gradcheck --no-pause-at-finding\n{code}", hear)
        assert kernel.run("'trigger' in vars(get_ipython().events)").value == "False"
    assert (tmp_path / "seen").exists()
    assert len(reply.of("display_data")) == 2
    assert "Repair:" in reply.shown()
    assert "Running" not in reply.shown()


def test_the_command_tells_a_finding_before_the_program_ends(tmp_path):
    (tmp_path / "train.py").write_text(UNZEROED.replace("STEPS", "5") + "    print('did', step, file=sys.stderr)")
    told = workbench(tmp_path, "run", "train.py").stderr
    assert told.count("Found while running") == 1
    assert told.index("did 0") < told.index("Found while running") < told.index("did 1") < told.index("Repair:")
