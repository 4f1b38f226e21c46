"""The buttons that try a repair, and that insert it as a new cell."""

import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from workbench.explanation import Explanation
from workbench.explorer.controls import Controls
from workbench.render.card import plain
from workbench.render.wording import trials
from workbench.trial.plan import Plan
from workbench.trial.verdict import TIME_LIMIT, run_trial

_TEXT = Markup('<div class="awb awb-trial tex2jax_ignore mathjax_ignore" role="status"><pre>{}</pre></div>')


class RepairBar:
    """The button for a trial first lists what it would replay, since that may have side effects, and runs on a second press."""

    def __init__(self, controls: Controls, explanation: Explanation, insert: Callable[[list[str]], None]) -> None:
        self._explanation = explanation
        self._insert = insert
        self._plan: Plan | None = None
        self._running: threading.Event | None = None
        self.rows: list[Any] = []
        cards = explanation.answer.cards
        choices = [
            (plain(f"Finding {finding + 1}: {offer.title}" if len(cards) > 1 else offer.title), (finding, repair))
            for finding, card in enumerate(cards)
            for repair, offer in enumerate(card.offers)
        ]
        if not choices or explanation.origin is None:
            return
        self._choice = controls.add(widgets.Dropdown, options=choices, description="Repair")
        self._choice.observe(lambda _: None if self._running else self._reset(""), "value")
        self._try = controls.button("Try it", self._press, button_style="primary")
        self._status = controls.add(widgets.HTML)
        buttons = [self._choice, self._try, controls.button("Insert repaired cell", self._insert_cells)]
        self.rows = [controls.row(buttons), self._status]

    def _say(self, text: str) -> None:
        self._status.value = str(_TEXT.format(text)) if text else ""

    def _reset(self, text: str) -> None:
        self._plan = self._running = None
        self._try.description = "Try it"
        self._say(text)

    def _press(self) -> None:
        if self._running:
            self.stop()
        elif self._plan:
            self._running, self._try.description = threading.Event(), "Stop"
            threading.Thread(
                target=copy_context().run, args=(self._run, self._plan, self._running), daemon=True
            ).start()
        else:
            self._plan = plan = self._explanation.plan(*self._choice.value)
            self._try.description = "Replay these cells"
            self._say(trials.announcement(plan.original.cells, plan.original.argv))

    def _run(self, plan: Plan, stop: threading.Event) -> None:
        try:
            self._reset(str(run_trial(plan, TIME_LIMIT, stop)))
        except OSError as error:
            self._reset(trials.could_not_start(error))

    def stop(self) -> None:
        if self._running:
            self._running.set()

    def _insert_cells(self) -> None:
        finding, repair = self._choice.value
        edited = self._explanation.repairs[finding][repair].edited(self._explanation.run.notes.sources)
        sources = sorted(edited, key=lambda source: source.cell or 0)
        if files := [source.name for source in sources if source.cell is None]:
            self._say(trials.edits_a_file(files[0]))
        else:
            self._insert([edited[source].rstrip("\n") for source in sources])

    def inserted(self, how: str) -> None:
        self._say(trials.INSERTED.get(how, ""))
