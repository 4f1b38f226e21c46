"""Tells findings in plain text as they become known, where there is no live view."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from workbench.findings.answer import Answer
from workbench.findings.summary import own_error
from workbench.report.text import for_terminal
from workbench.stepping.follower import Follower
from workbench.trace.waypoints import Phase

if TYPE_CHECKING:
    from workbench.capture.probes.waypoints import Waypoint


class News:
    """Tells each finding and each note once."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told: set[object] = set()

    def tell_what_is_new(self, answer: Answer) -> None:
        for diagnosis in answer.diagnoses:
            rows = diagnosis.card.rows
            places = ", ".join(dict.fromkeys(row.place for row in rows))
            sentences = (
                f"Found while running: {diagnosis.card.headline} See {places}. The full report comes at the end."
            )
            self._tell_once((diagnosis.kind, diagnosis.finding.time), sentences)
        for note in answer.notes:
            self._tell_once(note, f"Note: {note}")

    def _tell_once(self, key: object, sentences: str) -> None:
        if key not in self._told:
            self._told.add(key)
            self._tell(for_terminal(sentences))


class Announcer:
    """Listens to a recording, and never holds it. In a sound run it looks at the trace only if it `looks_regularly`."""

    def __init__(self, tell: Callable[[str], None], looks_regularly: bool) -> None:
        self._tell = tell
        self._phases = [Phase.BACKWARD, Phase.STEP]
        if looks_regularly:
            self._phases.append(Phase.ITERATION)
        self._follower = Follower()
        self._news = News(tell)

    def wants(self, phase: Phase) -> bool:
        return phase in self._phases

    def reached(self, waypoint: "Waypoint") -> None:
        follower = self._follower
        if follower.has_news(waypoint) or follower.is_look_due(waypoint):
            began = time.thread_time()
            self._news.tell_what_is_new(follower.look(waypoint).answer)
            follower.rest_after(time.thread_time() - began)

    def failed(self, error: str) -> None:
        self._tell(f"Further findings will be told only at the end. {own_error(error)}")
