"""A replay asks before it runs unconfined or goes on to unrelated cells, and what it lists gives no source away."""

import builtins
import subprocess
import sys

import psutil
import pytest
from support.buttons import Bar
from support.sandboxes import limit_to, require_namespaces
from support.shell import fresh_shell, run_cells

SETUP = "import torch\nw = torch.ones(2, requires_grad=True)"
FAULT = "y = w.exp()\ny += 1\ny.sum().backward()"
SCRIPT = f"{SETUP}\n{FAULT}\n"
NEEDS_A_HIDDEN_CELL = [f"{SETUP}\nflags = []", "exec('flags.append(1)')", FAULT.replace("y += 1", "if flags: y += 1")]


@pytest.fixture
def user(monkeypatch, tmp_path, capsys):
    """Runs cells and answers each question with a word, or with an error. Returns the output and the questions."""
    monkeypatch.chdir(tmp_path)

    def run(*cells, answer):
        questions = []

        def ask(question):
            questions.append(capsys.readouterr().out + question)
            if isinstance(answer, Exception):
                raise answer
            return answer

        monkeypatch.setattr(builtins, "input", ask)
        with fresh_shell() as shell:
            for cell in cells:
                capsys.readouterr()
                shell.run_cell(cell, store_history=True)
        return "".join(capsys.readouterr()), questions

    return run


@pytest.mark.parametrize("answer", ["no", "", EOFError(), NotImplementedError()], ids=repr)
@pytest.mark.parametrize("last_cells", [[FAULT, "%gradcheck last --replay"], [f"%%gradcheck --try\n{FAULT}"]], ids=len)
def test_nothing_runs_unconfined_without_a_yes(user, monkeypatch, tmp_path, last_cells, answer):
    limit_to("redirects alone", monkeypatch, tmp_path)
    said, (question,) = user(f"{SETUP}\n!echo ran >> log", *last_cells, answer=answer)
    assert (tmp_path / "log").read_text() == "ran\n"
    assert "--allow-unconfined" in said
    assert "In[1]  sets w; runs a shell command" in question
    assert "change or delete your files" in question
    assert "stay as they are" not in question


@pytest.mark.parametrize(
    ("option", "count"), [("", 1), pytest.param("--allow-unconfined", 0, marks=pytest.mark.exhaustive)]
)
def test_a_yes_or_the_option_lets_it_run(user, monkeypatch, tmp_path, option, count):
    limit_to("redirects alone", monkeypatch, tmp_path)
    said, questions = user(SETUP, FAULT, f"%gradcheck last --replay {option}", answer=" Yes ")
    assert ("+ y = y + 1" in said, len(questions)) == (True, count)


def test_a_script_on_a_system_that_forbids_namespaces_is_refused_with_the_flag(tmp_path):
    """The limit holds only within the namespace that `unshare` makes. What is piped in is not taken for an answer."""
    require_namespaces()
    (tmp_path / "train.py").write_text(SCRIPT)
    line = (
        f"echo 0 > /proc/sys/user/max_user_namespaces && {sys.executable} -m workbench run --try train.py --key sk-1234"
    )
    done = subprocess.run(
        ["unshare", "-Ur", "sh", "-c", line], cwd=tmp_path, input="y\n", capture_output=True, text=True
    )
    assert "does not allow the namespaces" in done.stderr
    assert "--allow-unconfined" in done.stderr
    assert "Replaying" not in done.stderr
    assert "sk-1234" not in done.stderr


@pytest.mark.usefixtures("warm_sandbox")
@pytest.mark.parametrize(("answer", "is_shown"), [("y", True), ("n", False), (EOFError(), False)], ids=repr)
def test_other_cells_run_only_after_a_yes(user, answer, is_shown):
    said, (question,) = user(*NEEDS_A_HIDDEN_CELL, "%gradcheck last --replay", answer=answer)
    assert "left out:\n  In[2]" in question
    assert ("Repair:" in said, "--allow-other-cells" in said) == (is_shown, not is_shown)


@pytest.mark.usefixtures("warm_sandbox")
@pytest.mark.parametrize(("answer", "verdict"), [("y", "The fault is gone"), ("n", "--allow-other-cells")])
def test_a_trial_asks_for_other_cells_too(user, answer, verdict):
    *earlier, last = NEEDS_A_HIDDEN_CELL
    said, questions = user(*earlier, f"%%gradcheck --try\n{last}", answer=answer)
    assert (verdict in said, len(questions)) == (True, 1)


@pytest.mark.usefixtures("warm_sandbox")
def test_the_list_of_cells_has_no_source(user):
    secret = "import os\nos.environ['TRACKER_KEY'] = 'sk-1234'; del os.environ['TRACKER_KEY']"
    said, questions = user(SETUP, secret, FAULT, "%gradcheck last --replay", answer="n")
    assert ("In[2]  imports os" in said, "sk-1234" in said, questions) == (True, False, [])


@pytest.mark.usefixtures("warm_sandbox")
def test_the_button_asks_for_other_cells():
    *earlier, last = NEEDS_A_HIDDEN_CELL
    with Bar(run_cells([*earlier, f"%%gradcheck\n{last}"]).reports[0]) as bar:
        bar.press("Try it", "Replay")
        assert "left out:\n  In[2]" in bar.text
        bar.press("Replay them too")
        assert "The fault is gone" in bar.text


def test_the_button_says_when_a_replay_is_unconfined_and_keeps_to_the_time_limit(monkeypatch, tmp_path):
    limit_to("redirects alone", monkeypatch, tmp_path)
    with Bar(run_cells([SETUP, f"%%gradcheck --timeout 0.01\n{FAULT}"]).reports[0]) as bar:
        bar.press("Try it")
        assert "change or delete your files" in bar.text
        bar.press("Replay unconfined")
        assert "reached its time limit" in bar.text


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a replay may outlive its owner")
@pytest.mark.exhaustive
def test_a_replay_ends_when_the_process_that_asked_for_it_is_killed(tmp_path):
    waits_in_a_replay = (
        "import os, time\nif 'AUTOGRAD_WORKBENCH_REPLAY' in os.environ:\n    os.system('setsid sleep 100')"
    )
    (tmp_path / "train.py").write_text(f"{waits_in_a_replay}\n{SCRIPT}")
    command = [sys.executable, "-m", "workbench", "run", "--try", "--allow-unconfined", "train.py"]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as owner:
        replay = []
        while not any(each.name() == "sleep" for each in replay if each.is_running()):
            with pytest.raises(psutil.TimeoutExpired):
                owner.wait(0.2)
            replay = owner.children(recursive=True)
        owner.kill()
    _, alive = psutil.wait_procs(replay, timeout=5)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
