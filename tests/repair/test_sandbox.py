"""A sandboxed program sees what it would have seen, and the user's files stay as they are."""

import shutil
import sys
import textwrap
import threading
import time

import pytest
from support.commands import python

from workbench.replay.run import Job, announcement, replay
from workbench.replay.sandbox.enforcement import is_enforced
from workbench.replay.sandbox.process import Sandbox

needs_landlock = pytest.mark.skipif(not is_enforced(), reason="this system has no Landlock")

# Each step is followed by a look at all the files. Plain Python, on a copy of the folder, is the oracle.
STEPS = """
open("log.txt", "a").write(" more")
open("new.txt", "x").write("new")
open("log.txt", "x")
open("absent/file", "w")
open("runs", "w")
open("best.pt", "r+").write("B")
Path("link").write_text("through the link")
Path("data/../notes.txt").absolute().write_text("by another way")
os.truncate("log.txt", 3)
os.chmod("data/a.txt", 0o600)
Path("data/b.txt").touch()
os.remove("data/a.txt")
os.remove("data/a.txt")
os.remove("data")
os.rmdir("data")
open("data/a.txt", "a").write("again")
os.replace("data/b.txt", "best.pt")
os.rename("absent", "best.pt")
os.remove("link"), os.symlink("new.txt", "link"), os.readlink("link")
os.link("old.txt", "twin.txt"), open("twin.txt", "a").write("!")
os.mkdir("data")
os.makedirs("data", exist_ok=True), os.makedirs("out/deep")
shutil.copytree("runs", "out/copy").startswith("out")
shutil.move("runs/1", "out/moved")
shutil.rmtree("runs"), os.path.exists("runs/2/weights")
os.rename("out", "runs")
sorted(glob.glob("runs/**", recursive=True)), sorted(os.listdir(b"runs")), os.path.exists("")
os.chdir("runs/deep"), Path("here").write_text("x"), Path("../../log.txt").read_text(), os.chdir("../..")
tempfile.NamedTemporaryFile(dir=".").write(b"gone")
bz2.open("log.txt", "wb").close(), gzip.open("log.txt", "wb").close(), os.remove("log.txt")
np.save("array", np.arange(3)), np.load("array.npy"), np.load("array.npy", mmap_mode="r").sum()
torch.save(torch.ones(2), "best.pt"), torch.load("best.pt"), torch.load(f="best.pt", mmap=True)
torch.jit.save(torch.jit.script(torch.nn.ReLU()), "best.pt"), torch.jit.load("best.pt")(torch.ones(1))
torch.jit.trace(torch.nn.Tanh(), torch.ones(1)).save("best.pt"), torch.jit.load("best.pt")(torch.ones(1))
torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), "m.pt2"), type(torch.export.load("m.pt2"))
save_file({"w": torch.ones(2)}, "best.pt"), load_file("best.pt")
sqlite3.connect("study.db").execute("create table t(x)").fetchall(), sqlite3.connect(":memory:").close()
[batch.tolist() for batch in torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)]
"""
PROGRAM = f"""
import bz2, glob, gzip, os, shutil, sqlite3, sys, tempfile
from pathlib import Path
import numpy as np, torch
from safetensors.torch import load_file, save_file

def look(path):
    text = path.read_text() if path.suffix == ".txt" else ""
    return str(path), path.lstat().st_mode, text

if __name__ == "__main__":
    seen = []
    for step in {STEPS.strip().splitlines()!r}:
        try:
            result = eval(step)
        except OSError as error:
            result = type(error)
        seen.append(f"{{step}} -> {{result}} {{[look(path) for path in sorted(Path().rglob('*'))]}}")
    Path(sys.argv[1], "seen").write_text("\\n".join(seen))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's folder, which is also the current one."""
    folder = tmp_path / "project"
    names = [
        "log.txt",
        "notes.txt",
        "old.txt",
        "best.pt",
        "data/a.txt",
        "data/b.txt",
        "runs/1/weights",
        "runs/2/weights",
    ]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    (folder / "link").symlink_to("notes.txt")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(tmp_path)
    return folder


@pytest.fixture
def without_landlock(folder, monkeypatch):
    (folder.parent / "landlock.py").write_text("raise ImportError")
    monkeypatch.setitem(sys.modules, "landlock", None)


def state_of(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.lstat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in paths}


def replay_script(folder, text):
    script = folder.parent / "script.py"
    script.write_text(textwrap.dedent(text))
    return replay(Job(argv=[str(script)]), time.monotonic() + 120, threading.Event())


@pytest.mark.parametrize("has_landlock", [pytest.param(True, marks=needs_landlock), False])
def test_a_program_finds_its_own_changes_and_the_user_finds_none(folder, has_landlock, request):
    if not has_landlock:
        request.getfixturevalue("without_landlock")
    (folder.parent / "program.py").write_text(PROGRAM)
    copy = shutil.copytree(folder, folder.parent / "copy", symlinks=True)
    python(copy, folder.parent / "program.py", folder.parent, check=True)
    before = state_of(folder)
    with Sandbox.create() as sandbox:
        assert sandbox.run("program", time.monotonic() + 120, threading.Event(), {}) == 0, sandbox.last_line()
        seen = (sandbox.folder / "seen").read_text()
    assert seen.splitlines() == (folder.parent / "seen").read_text().splitlines()
    assert state_of(folder) == before
    assert not sandbox.folder.exists()


@needs_landlock
def test_child_processes_and_native_code_are_refused(folder):
    before = state_of(folder)
    result = replay_script(
        folder,
        """
        import ctypes, os, subprocess
        for line in ["echo x > log.txt", "echo x > new", "rm best.pt", "mv data gone", "mkdir out", "rm -r runs"]:
            assert os.system(line) != 0
        libc = ctypes.CDLL(None)
        assert libc.truncate(b"best.pt", 0) == libc.unlink(b"link") == libc.open(b"best.pt", os.O_WRONLY) == -1
        assert subprocess.check_output("cat old.txt 2> /dev/null", shell=True) == b"my old.txt"
        """,
    )
    assert result.error is None
    assert state_of(folder) == before


def test_a_file_too_large_to_copy_is_refused(folder):
    with (folder / "huge").open("wb") as huge:
        huge.truncate(2 << 30)
    result = replay_script(folder, "open('huge', 'rb').read(1)\nopen('huge', 'r+')")
    assert result.refusal == f"PermissionError: [Errno 13] Permission denied: '{folder / 'huge'}'"
    assert (folder / "huge").stat().st_size == 2 << 30


def test_a_system_that_cannot_protect_the_files_says_so(without_landlock):
    said = announcement(Job(argv=["train.py"]), "This runs again.")
    assert "cannot protect your files" in said
    assert "stay as they are" not in said
