"""Two fixed-threshold rules. Both are given rows that are already lined up, without padding."""

import numpy as np

import sgl_otel
from sgl_otel.dumps.compare.elements import Tolerance, compare_values
from sgl_otel.dumps.dtypes import DTYPES

_RTOL = {np.dtype(dtype.numpy): dtype.tolerance for dtype in DTYPES.values()}


def sglang_rule(a, b):
    """The default of `sglang.srt.debug_utils.comparator` in SGLang 1.0.1: `rel <= 0.001`."""
    a, b = a.astype(float), b.astype(float)
    return not 1 - 2 * (a * b).sum() / (a * a + b * b).sum() <= 1e-3


def element_rule(a, b):
    """What `dump diff` does when it is given the `rtol` that fits the dtype."""
    return compare_values(a, b, Tolerance(max(_RTOL[a.dtype], _RTOL[b.dtype]))) is not None


def first_layer(rule, a, b):
    """The layer of the first tap that fails the rule, or None."""
    reference = {token: (taps, row) for rows, taps in a for token, row in rows.items()}
    for rows, taps in b:
        for key, values in taps.items():
            expected = np.stack([step[key][row] for step, row in map(reference.get, rows)])
            if rule(expected, values[list(rows.values())]):
                return int(key.split(".")[1])
    return None


def is_finite(run):
    real = (values[list(rows.values())] for rows, taps in run for values in taps.values())
    return all(np.isfinite(values).all() for values in real)


def load(folder):
    """For each step, its rows by request and position, and its layers' taps."""
    steps, first_request = [], 0
    for path in sorted(folder.rglob("*.safetensors")):
        dump = sgl_otel.load_dump(path, "np")
        requests, positions = dump.info.requests, dump.info.positions
        rows = {
            (first_request + number, positions[row]): row
            for number, request in enumerate(requests)
            for row in range(request.start, request.stop)
            if positions[row] >= 0
        }
        first_request += len(requests) == 1  # requests that ran one after the other
        layered = (key for key in dump if key.startswith("layers."))
        steps.append((rows, {key: dump[key].reshape(len(positions), -1) for key in layered}))
    return steps
