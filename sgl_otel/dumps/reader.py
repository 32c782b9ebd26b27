"""Reads a dump one tensor at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sgl_otel.dumps.dtypes import Array
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.files import open_tensors
from sgl_otel.dumps.header import decode_metadata, is_dump, plain_header
from sgl_otel.dumps.locations import reading, without_credentials
from sgl_otel.dumps.records import OTHERS_SUFFIX, RANGE_SUFFIX, Tap
from sgl_otel.dumps.statistics import Summary, measure, summarise


class DumpReader:
    """Given a request, it shows only that request's rows, of the taps that have any.

    With `plain`, it also opens safetensors files that are not dumps.
    """

    def __init__(self, location: str, request: str | None = None, *, plain: bool = False) -> None:
        self.location = without_credentials(location)
        with reading(location):
            self._file = open_tensors(location)
            try:
                metadata, self._shapes = self._file.metadata, self._file.shapes()
                if plain and not is_dump(metadata):
                    self._header = plain_header(self._shapes, self.location)
                else:
                    self._header = decode_metadata(metadata, self._shapes, self.location)
                self.info = self._header.info
                self.has_tensors = self._header.summaries is None
                if request is not None:
                    self._check(request)
            except BaseException:
                self._file.close()
                raise
        self._request = request
        self.taps = self._header.taps
        if request is not None:
            self.taps = {key: tap for key, tap in self.taps.items() if self.rows(tap) is not None}

    def __enter__(self) -> DumpReader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def rows(self, tap: Tap) -> Sequence[int] | None:
        """The rows that `real` keeps, or None if it keeps the whole tensor."""
        if self._request is None:
            return self.info.real_rows(tap)
        return self.info.request_rows(tap, self._request)

    def take(self, tap: Tap, dims: int, rows: Sequence[int] | Array) -> Array:
        """Some rows of a tap, whose first `dims` dimensions together count rows."""
        if not self.has_tensors:
            raise self.no_tensors()
        with reading(self.location):
            if isinstance(rows, range):
                return self._file.read(tap, dims, rows.start, rows.stop)
            picked = np.asarray(rows, dtype=int)
            start, stop = (int(picked.min()), int(picked.max()) + 1) if len(picked) else (0, 0)
            values: Array = self._file.read(tap, dims, start, stop)[picked - start]
            return values

    def whole(self, tap: Tap) -> Array:
        return self.take(tap, 0, range(1)).reshape(tap.shape)

    def real(self, tap: Tap) -> Array:
        """A request's rows are stacked. Otherwise `[batch, tokens, hidden]` keeps its shape."""
        dims = self.info.row_dims(tap)
        if (rows := self.rows(tap)) is None:
            return self.whole(tap)
        if dims == 2 and self._request is None:
            return self.whole(tap)[:, : len(rows)]
        return self.take(tap, dims or 1, rows)

    def others(self, tap: Tap) -> Tap | None:
        """The tensor with the ranges of the tap's withheld rows, if the dump has one."""
        key = tap.key.removesuffix(RANGE_SUFFIX) + OTHERS_SUFFIX
        if self._request is not None or key not in self._shapes:
            return None
        (found,) = plain_header({key: self._shapes[key]}, self.location).taps.values()
        return found

    def summary(self, tap: Tap) -> Summary:
        if self._header.summaries is not None:
            return self._header.summaries[tap.key]
        if self._request is not None:
            return Summary(measure(self.real(tap), self.rows(tap)))
        return summarise(self.whole(tap), tap, self.info)

    def no_tensors(self) -> DumpError:
        return DumpError(
            f"{self.location} holds statistics of the whole step and no tensors: read it with "
            "`sgl-otel dump show`, or record with SGLANG_GRAPH_DEBUG_MODE=full"
        )

    def _check(self, request: str) -> None:
        if not self.has_tensors:
            raise self.no_tensors()
        if self.info.locates(request):
            return
        if any(known.is_named(request) for known in self.info.requests):
            raise DumpError(
                f"{self.location} does not record which rows are those of {request!r}: "
                "load the whole step"
            )
        if any(other.is_named(request) for other in self.info.others):
            raise DumpError(
                f"{self.location} withholds the rows of {request!r}, which was not traced: trace "
                "it, or record with SGLANG_GRAPH_DEBUG_WHOLE_BATCH=1"
            )
        ids = ", ".join(repr(known.id) for known in self.info.requests[:8])
        advice = f"its requests are {ids}" if ids else "pass request_ids to gdebug.step"
        raise DumpError(f"{self.location} has no request {request!r}: {advice}")
