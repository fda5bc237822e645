"""Progress on stderr: a bar on a terminal, and otherwise a plain line now and then."""

import sys
import time
from typing import Any

from tqdm import tqdm

from ort_trainer._base.progress import bar_size
from ort_trainer._fit.metrics import Row
from ort_trainer._fit.monitor import Figures

_SECONDS_BETWEEN_LINES = 30.0
_SECONDS_BETWEEN_DRAWS = 0.1
_SMOOTHING = 0.02


class Display:
    def __init__(self, shows: bool) -> None:
        self._shows = shows
        self._bar: Any = None
        self._total: int | None = None
        self._row: Row | None = None  # the latest, unless a line has shown it
        self._seconds = 0.0  # of an update, smoothed
        self._samples = 0.0  # likewise
        self._updates = 0
        self._line_due = 0.0

    def start(self, step: int, total: int | None) -> None:
        self._total = total
        if self._shows and sys.stderr is not None and sys.stderr.isatty():
            layout = "{desc} |{bar}| {elapsed}" if total else "{desc}  {elapsed}"
            self._bar = tqdm(total=total, initial=step, desc="starting", bar_format=layout, **bar_size(sys.stderr))

    def say(self, text: str) -> None:
        if self._shows and sys.stderr is not None:
            try:
                tqdm.write(text, file=sys.stderr)
                sys.stderr.flush()
            except OSError:  # Ctrl-C has also ended the `tee` that we write to, and the save must still happen
                self._shows = False

    def show_evaluation(self, step: int, figures: Figures) -> None:
        words = [f"{key.removeprefix('eval_')} {value:.4g}" for key, value in figures.items()]
        self.say(f"step {step}  eval {'  '.join(words)}")

    def show_update(self, row: Row, samples: float, seconds: float) -> None:
        if not self._shows:
            return
        self._row = row
        self._updates += 1
        if self._updates > 1:  # the first includes the build
            weight = max(_SMOOTHING, 1 / (self._updates - 1))
            self._seconds += (seconds - self._seconds) * weight
            self._samples += (samples - self._samples) * weight
        if time.monotonic() >= self._line_due:
            self._show_row()
            pause = _SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_DRAWS
            self._line_due = time.monotonic() + pause

    def _show_row(self) -> None:
        if self._row is None:
            return
        if self._bar is None:
            self.say(self._describe(self._row))
            self._row = None
        else:
            self._bar.n = min(self._row["step"], self._total or self._row["step"])
            self._bar.set_description_str(self._describe(self._row))

    def _describe(self, row: Row) -> str:
        words = [f"step {row['step']}" + (f"/{self._total}" if self._total else "")]
        words.append("loss nan" if row["loss"] is None else f"loss {row['loss']:.4g}")
        if row["lr"] is not None:
            words.append(f"lr {row['lr']:.3g}")
        if self._seconds:
            rate = self._samples / self._seconds
            decimals = 0 if rate >= 100 else 1
            words.append(f"{rate:,.{decimals}f} samples/s")
            if self._total:
                words.append(f"{tqdm.format_interval(max(0, self._total - row['step']) * self._seconds)} left")
        return "  ".join(words)

    def close(self) -> None:
        self._show_row()
        if self._bar is not None:
            self._bar.close()
        self._bar = self._row = None
