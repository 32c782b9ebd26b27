"""A signal handler runs after each call of a built-in that a step makes, in turn."""

import itertools
import signal
import sys
from contextlib import nullcontext, suppress

import pytest
import torch

import sgl_otel
from sgl_otel.graph import gdebug

pytestmark = pytest.mark.parametrize("is_explicit", [True, False])


class Limit(Exception):
    pass


def run_step(is_explicit, value=0.0):
    with gdebug.step() if is_explicit else nullcontext():
        gdebug.capture_tensor("x", torch.full((2, 2), value))


def interrupt_everywhere(handler, is_explicit):
    """Yields after each interrupted step."""

    def count_down(frame, event, argument):
        nonlocal left
        left -= event == "c_return"
        if not left:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    run_step(is_explicit)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        for turn in itertools.count(1):
            left = turn
            with suppress(Limit):
                sys.setprofile(count_down)
                run_step(is_explicit)
                sys.setprofile(None)
                if left > 0:
                    break
            yield turn
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert turn > 30


def test_a_timeout_in_one_step_does_not_cost_the_next(recorded, is_explicit):
    def time_out(number, frame):
        raise Limit

    for turn in interrupt_everywhere(time_out, is_explicit):
        run_step(is_explicit, float(turn))
        assert sgl_otel.load_dump(recorded.files()[-1])["x"].tolist() == [[turn] * 2] * 2


def test_a_handler_can_save_the_flight_recorder(recorded, is_explicit):
    def save(number, frame):
        gdebug.save_recent()
        pending.append(sgl_otel.flush(60).pending)

    gdebug.enable(mode="flight")
    pending = []
    turns = list(interrupt_everywhere(save, is_explicit))
    assert pending == [0] * len(turns)
    gdebug.save_recent()
    assert len(recorded.files()) == len(turns) + 2
