"""Runs random programs with tracing off and on, and compares all that they can observe.

python -m tests.core.soak [--first SEED] [--programs N] [--minutes M]
"""

import argparse
import ast
import difflib
import faulthandler
import gc
import itertools
import logging
import os
import pprint
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from random import Random

import sgl_otel
from sgl_otel.journal import unfinished
from tests.core.random_programs import Run, draw
from tests.support.receiver import Receiver
from tests.support.recorded import written

HANG_SECONDS = 120


def run_program(seed, folder, endpoint, is_traced):
    """The body of a forked process."""
    random = Random(seed)
    program = [("catch", 0, draw(random)) for _ in range(4)]
    run = Run(folder / "traces/data", bool(endpoint))
    (folder / "traces").mkdir()
    os.chdir(folder)
    signal.signal(signal.SIGALRM, run.on_alarm)

    # Our own warnings say what was lost. Anything else that is logged or raised is a harm.
    handler = logging.Handler(logging.WARNING)
    handler.addFilter(lambda said: said.name != "sgl_otel" or "incomplete" in said.getMessage())
    handler.emit = lambda said: run.problems.append(handler.format(said))
    logging.getLogger().addHandler(handler)
    sys.unraisablehook = lambda said: run.problems.append(f"{said.exc_value!r} in {said.object}")

    os.environ["SGL_OTEL_JOURNAL_MB"] = "256"
    sgl_otel.configure(directory=run.data, endpoint=endpoint, enabled=is_traced)
    gc.set_threshold(random.choice([1, 5, 50, 700]))
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    log = run.outcome(program)
    run.kept.clear()
    gc.collect()
    if sgl_otel.generation(prompt="outside any region").span.is_recording():
        run.problems.append("a region is current after the program")
    run.report(log=log, cleanups=sorted(run.cleanups))


def run_in_child(seed, folder, endpoint, is_traced):
    """Returns the main process's report, and all reports."""
    folder.mkdir()
    if (child := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            faulthandler.register(signal.SIGUSR1)
            run_program(seed, folder, endpoint, is_traced)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    deadline = time.monotonic() + HANG_SECONDS
    while (ended := os.waitpid(child, os.WNOHANG))[0] == 0:
        if time.monotonic() > deadline:
            os.killpg(child, signal.SIGUSR1)
            time.sleep(1)
            os.killpg(child, signal.SIGKILL)
        time.sleep(0.005)
    assert ended[1] == 0, f"the program crashed or hung, with wait status {ended[1]}"
    reports = {path.name: ast.literal_eval(path.read_text()) for path in folder.glob("report-*")}
    return reports[f"report-{child}"], list(reports.values())


def stored_ids(folder, *, ended):
    """The spans in the data folders: those left open, and with `ended` the others too."""
    spans = []
    for data in (folder / "traces").iterdir():
        spans += unfinished.open_spans(data, running=False)
        spans += written(data) if ended else ()
    return {span.span_id for span in spans if not span.cut}


def check(seed, receiver, folder):
    """Returns how many spans the program made."""
    endpoint = receiver.url if seed % 3 == 0 else ""
    receiver.spans.clear()
    plain, _ = run_in_child(seed, folder / "off", endpoint, False)
    traced, reports = run_in_child(seed, folder / "on", endpoint, True)

    for part in ("log", "cleanups"):
        off, on = (pprint.pformat(report[part]).splitlines() for report in (plain, traced))
        assert off == on, "\n".join(difflib.unified_diff(off, on, "off", "on", lineterm=""))
    off, on = ({f.name: f.read_bytes() for f in folder.glob(f"{x}/own-*")} for x in ("off", "on"))
    assert off == on, "the program's own files differ"
    assert not (problems := [each for one in reports for each in one["problems"]]), problems

    made = {span_id for report in reports for span_id in report["span_ids"]}
    dropped = sum(report["dropped"] for report in reports)
    faults = {fault for report in reports for fault in report["faults"]}
    # A span that a timeout left open is reported as unfinished, and the next run sends it.
    missing = made - stored_ids(folder / "on", ended=not endpoint)
    missing -= {span.span_id.hex() for span in receiver.spans}
    if "deleted" in faults:  # No process is left to count what a child had open at its exit.
        missing -= {span_id for report in reports for span_id in report.get("left_open", ())}
    assert len(missing) <= dropped, f"{len(missing)} spans lost, {dropped} counted, after {faults}"
    assert faults or not dropped, f"{dropped} spans dropped without a cause"
    return len(made)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--programs", type=int)
    parser.add_argument("--minutes", type=float, default=20)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    faulthandler.enable()
    deadline, spans, failed, count = time.monotonic() + args.minutes * 60, 0, [], 0
    with Receiver() as receiver:
        with tempfile.TemporaryDirectory() as folder:  # Imports once what every child needs.
            sgl_otel.configure(directory=folder, endpoint=receiver.url)
            sgl_otel.region("first").end()
            sgl_otel.shutdown()
        gc.freeze()
        for seed in itertools.islice(itertools.count(args.first), args.programs):
            if time.monotonic() > deadline:
                break
            count += 1
            with tempfile.TemporaryDirectory() as folder:
                try:
                    spans += check(seed, receiver, Path(folder))
                except AssertionError as error:
                    failed.append(seed)
                    print(f"seed {seed}: {error}"[:3000], flush=True)
    print(f"{count} programs, {spans} spans, failed: {failed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
