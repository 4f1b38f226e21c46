"""The buttons below a card, pressed without a browser."""

import html
import re
import time

from workbench.explorer.controls import Controls
from workbench.explorer.repairs.bar import RepairBar


class Bar:
    def __init__(self, report):
        self.inserted = []
        self._controls = Controls()
        self._bar = RepairBar(self._controls, report._explanation, self._insert)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._controls.close()

    def _insert(self, texts):
        self.inserted += texts

    def press(self, *labels):
        """Press buttons in turn, and wait for the work of each."""
        for label in labels:
            buttons = [child for row in self._bar.rows for child in getattr(row, "children", ())]
            (button,) = [each for each in buttons if each.description.startswith(label)]
            before = len(self.inserted)
            button.click()
            if len(self.inserted) > before:
                self._bar.inserted("inserted")
            while self._bar._panel.is_busy:
                time.sleep(0.02)

    @property
    def text(self):
        return html.unescape(re.sub(r"<[^>]*>", "", self._bar.rows[1].value))
