"""TensorBoard events, written from values already on the host so that logging never syncs a GPU.

Records go straight to the file. With no writer thread, a full disk is an ordinary error and
nothing waits in a queue when the job is killed.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

_BUCKETS = 40


class Events:
    def __init__(self, folder: Path, label: str) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        self._protos, self._summary = event_pb2, summary
        for old in folder.glob(f"events.out.tfevents.*.{'[0-9]' * 6}.{label}"):
            old.unlink()
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{label}"
        self._file = self._path.open("wb")
        self._records = RecordWriter(self._file)
        self._write(file_version="brain.Event:2")

    @classmethod
    def replacing(cls, folder: Path) -> "Events":
        """The job's own events. A resumed job logs every step again, so old ones go."""
        events = cls(folder, "job")
        # This tells a TensorBoard that is already watching to forget them too.
        start = events._protos.SessionLog(status=events._protos.SessionLog.START)
        events._write(step=0, session_log=start)
        return events

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._naming_the_file():
            self._file.close()

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def _write(self, **fields: Any) -> None:
        record = self._protos.Event(wall_time=time.time(), **fields).SerializeToString()
        with self._naming_the_file():
            self._records.write(record)
            self._file.flush()

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        summary = self._protos.Event().summary
        for tag, value in values.items():
            summary.value.add(tag=tag, simple_value=value)
        self._write(step=step, summary=summary)

    def histogram(self, tag: str, values: Tensor, step: int, counts: Tensor | None = None) -> None:
        points = values.detach().cpu().double().flatten().numpy()
        weights = np.ones_like(points) if counts is None else counts.numpy()
        points, weights = points[np.isfinite(points)], weights[np.isfinite(points)]
        if not len(points):
            return
        low, high = points.min(), points.max()
        edges = np.linspace(low, high + 1e-9 * max(abs(high), 1e-30), _BUCKETS + 1)
        buckets = np.histogram(points, edges, weights=weights)[0]
        moments = weights.sum(), weights @ points, weights @ points**2
        limits = edges.tolist(), [0.0, *buckets.tolist()]
        self._write(
            step=step, summary=self._summary.histogram_raw(tag, low, high, *moments, *limits)
        )

    def hparams(self, settings: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        # The first record would fix the table's columns to this run's, for every other run too.
        for summary in self._summary.hparams(dict(settings), dict(metrics))[1:]:
            self._write(summary=summary)
        self.scalars(metrics, 0)

    def image(self, tag: str, png: bytes, width: int, height: int) -> None:
        summary = self._protos.Event().summary
        image = summary.value.add(tag=tag).image
        image.width, image.height, image.colorspace = width, height, 4
        image.encoded_image_string = png
        self._write(step=0, summary=summary)
