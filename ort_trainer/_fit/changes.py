"""What each call of `fit` has changed in the settings, so that a resume can change it again.

What a script changes between two calls is not noted: it does that again on its way back to where the run stands.
"""

import contextlib
from collections.abc import Iterator
from typing import TypedDict

from ort_trainer._fit.config import RunPosition
from ort_trainer._fit.protocols import Settings, SettingTable


class Change(TypedDict):
    """The work of one call. A setting that only one of the tables has was added or removed."""

    end: RunPosition
    before: SettingTable
    after: SettingTable


class Changes:
    def __init__(self, settings: Settings) -> None:
        self.made: list[Change] = []  # those that the trainer has now, oldest first
        self._settings = settings
        self._earlier: list[Change] = []  # those of the calls before this one
        self._start: SettingTable = {}  # the settings when this call began

    def begin_call(self) -> None:
        self._earlier = self.made
        self._start = self._settings.read()

    def note(self, end: RunPosition) -> None:
        """Brings the entry of the current call up to date."""
        before, after = self._settings.difference(self._start, self._settings.read())
        self.made = self._earlier
        if before or after:
            self.made = [*self._earlier, Change(end=end, before=before, after=after)]

    @contextlib.contextmanager
    def moving_to(self, wanted: list[Change]) -> Iterator[None]:
        """Takes back those that are not wanted and makes those that are. If the block raises, nothing has changed."""
        shared = 0
        while shared < min(len(wanted), len(self.made)) and wanted[shared] == self.made[shared]:
            shared += 1
        settings = self._settings
        start = settings.read()
        try:
            for change in reversed(self.made[shared:]):
                settings.change(change["after"], change["before"])
            for change in wanted[shared:]:
                settings.change(change["before"], change["after"])
            yield
        except BaseException:
            settings.change(settings.read(), start)
            raise
        self.made = wanted
