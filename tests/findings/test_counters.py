"""Iterations are named by the user's own variables. Each generated loop notes what it would print, and that is the oracle."""

import asyncio
import io
import itertools
import pickle
import random
import textwrap

import numpy as np
import pytest
import torch
from support.programs import compiled, namespace, recorded
from tqdm import tqdm

from workbench.explorer.scene import Scene

SETUP = """
    net, data, printed = nn.Linear(2, 1), torch.ones(5, 2), []
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    def train(**variables):
        printed.append(tuple(variables.items()))
        opt.zero_grad()
        net(data).sum().backward()
        opt.step()
    def batches():
        for row in data:
            yield row * 2
"""
HEADERS = [
    "for {0} in range({1}):",
    "for {0} in range(3, {1} + 3):",
    "for {0} in range(0, 10 * {1}, 10):",
    "for {0} in reversed(range({1})):",
    "for {0}, row in enumerate(data, 1):",
    "for {0}, (a, b) in enumerate(zip(data, data)):",
    "for {0}, row in enumerate(batches()):",
    "for {0}, row in enumerate(torch.utils.data.DataLoader(data, shuffle=True)):",
    "for {0}, row in tqdm(enumerate(data), disable=None, file=io.StringIO()):",
    "for {0} in tqdm(np.arange({1}), file=io.StringIO()):",
    "{0} = 0\nwhile {0} < {1}:\n    {0} += 1",
    "{0} = 0\nfor row in batches():\n    {0} = {0} + 1",
]
SKIPS = [
    "if next(ticks) % 3 == 1:\n    continue",
    "if next(ticks) % 3 == 1:\n    data.sum()\n    continue",
    "with torch.no_grad():\n    for row in data:\n        net(row)",
    "data.mean()",
]


def generated_loop(chance, names, outer=()):
    """A loop that trains in its own body, in loops within it, or both."""
    variables = (*outer, next(names))
    train = f"train({', '.join(f'{name}={name}' for name in variables)})"
    parts = [chance.choice(SKIPS)] * (chance.random() < 0.5)
    inner = [
        generated_loop(chance, names, variables) for _ in range(chance.choice([0, 1, 1, 2]) if len(outer) < 2 else 0)
    ]
    parts += inner + [train] * (not inner or chance.random() < 0.3)
    return (
        chance.choice(HEADERS).format(variables[-1], chance.randrange(2, 5))
        + "\n"
        + textwrap.indent("\n".join(parts), "    ")
    )


def prepared():
    scope = namespace(io=io, np=np, tqdm=tqdm, ticks=itertools.count(), asyncio=asyncio)
    exec(compiled(SETUP), scope)
    return scope


def names_of_backwards(report):
    run = report._explanation.run
    return [run.iterations.name_at(time) for time in run.trace.backwards["time"].tolist()]


@pytest.mark.parametrize("at_rest", [False, True], ids=["watched", "resting"])
@pytest.mark.parametrize("seed", range(20))
def test_each_backward_is_named_as_the_loop_prints_it(request, seed, at_rest):
    if at_rest:
        request.getfixturevalue("early_rest")
    chance = random.Random(seed)
    names = iter(["epoch", "i", "k", *(f"n{number}" for number in range(30))])
    source = "\n".join(generated_loop(chance, names) for _ in range(chance.choice([1, 1, 2])))
    if seed % 2:
        source = f"def main():\n{textwrap.indent(source, '    ')}\nmain()"
    scope = prepared()
    report = recorded(source, scope)
    assert [name.counters for name in names_of_backwards(report)] == scope["printed"], source


@pytest.mark.parametrize(
    ("loop", "last"),
    [
        ("for epoch in range(2):\n for i, row in enumerate(data, 1): train()", "epoch 1, i 5"),
        ("for epoch in range(2):\n for row in data: train()", "iteration 9 (epoch 1)"),
        ("for _ in range(2):\n for i in range(3): train()", "iteration 5 (i 2)"),
        ("for label in [1, 1, 0]: train()", "iteration 2 (label 0)"),
        ("for row in data: train()", "iteration 4"),
        ("for i in range(6):\n train()\n if i == 4: loads(saved)", "i 5"),
        ("for row in data: train()\nfor row in data[:2]: train()", "iteration 1"),
        ("for i in range(2):\n for i in range(3): train()", "iteration 5 (i 2)"),
        ("try: 1 / 0\nexcept Exception:\n for step in range(3): train()", "step 2"),
    ],
)
def test_an_iteration_is_counted_only_where_the_variables_do_not_tell_it(loop, last):
    scope = prepared() | {"loads": pickle.loads, "saved": pickle.dumps(torch.nn.Linear(2, 2))}
    assert str(names_of_backwards(recorded(loop, scope))[-1]) == last


def test_the_card_the_data_and_the_explorer_agree():
    source = """
        state = data
        for epoch in range(1, 4):
            for i in range(10, 13):
                state = (state if (epoch, i) == (3, 10) else state.detach()) * net(data)
                state.sum().backward()
    """
    report = recorded(source, prepared())
    assert "epoch 2, i 12 → epoch 3, i 10" in str(report).replace("->", "→")
    assert report.findings[0].backward.counters == (("epoch", 3), ("i", 10))
    assert Scene(report._explanation).overview()["stops"][-1]["counters"] == "epoch 3, i 10"


def test_an_await_within_an_iteration_begins_no_new_one():
    source = """
        async def main():
            for i in range(5):
                loss = w.exp()
                await asyncio.sleep(0)
                loss.backward()
        asyncio.run(main())
    """
    report = recorded(source, namespace(asyncio=asyncio, w=torch.ones((), requires_grad=True)))
    assert "5 backwards over 5 iterations" in str(report)


def test_tasks_that_take_turns_are_no_loop():
    source = """
        async def job():
            y = net(data).sigmoid()
            await asyncio.sleep(0)
            y.data.mul_(2)
            y.sum().backward()
        async def main():
            await asyncio.gather(job(), job())
        asyncio.run(main())
    """
    (finding,) = recorded(source, prepared()).findings
    assert (finding.carried, finding.backward.iteration) == ((), None)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_lightning_is_counted_as_its_global_step(early_rest):
    lightning = pytest.importorskip("lightning")
    printed = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)

        def training_step(self, batch, index):
            printed.append(self.global_step)
            return self.net(batch).sum()

        def validation_step(self, batch, index):
            self.net(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, enable_model_summary=False)
    loader = torch.utils.data.DataLoader(torch.ones(40, 2))
    report = recorded("trainer.fit(model, loader, loader)", namespace(trainer=trainer, model=Model(), loader=loader))
    assert [str(name) for name in names_of_backwards(report)] == [f"iteration {step}" for step in printed]
    assert (report.findings, bool(report._explanation.run.notes.rests)) == ((), True)


@pytest.mark.exhaustive
def test_the_transformers_trainer_is_counted_as_its_global_step(early_rest, tmp_path):
    transformers = pytest.importorskip("transformers")
    printed = []
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    options = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, save_strategy="no", **options)
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 40
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    model.register_forward_hook(lambda *arguments: printed.append(trainer.state.global_step))
    report = recorded("trainer.train()", namespace(trainer=trainer))
    numbers = [name.number for name in names_of_backwards(report)]
    assert numbers in (printed, list(range(len(printed))))
    assert (report.findings, bool(report._explanation.run.notes.rests)) == ((), True)
