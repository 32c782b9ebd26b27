"""Random programs for the soak test: how they are drawn, and how they run.

A program is a list of statements, and a statement is `(name, choice, body)`. The method of
`Run` with that name runs it. `choice` is a random number that picks among its variants.
"""

import asyncio
import gc
import os
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from opentelemetry import trace

import sgl_otel
from sgl_otel.spans import runtime

ANYWHERE = ["note", "collect", "fail", "write", "finalizer", "call", "tool"]
ANYWHERE += ["region", "region", "generation", "catch", "generator", "generator"]
CONCURRENT = ["threads", "pool", "loop", "loop"]
ALONE = ["fork", "timeout", "file_fault"]
"""Only on the main thread, outside any event loop."""
ASYNC = ["plain", "async_region", "tasks", "cancel", "async_generator", "async_generator"]


class Planned(Exception):
    pass


def draw(random, depth=4, names=ANYWHERE + CONCURRENT + ALONE):
    program = []
    for name in random.choices(names, k=random.randint(1, 4) if depth else 0):
        if name in ("loop", *ASYNC[1:]):
            inside = ASYNC
        else:
            inside = ANYWHERE if name in ("threads", "pool", "plain", "generator") else names
        program.append((name, random.randrange(1 << 16), draw(random, depth - 1, inside)))
    return program


class Run:
    """Keeps all that a program can observe of itself, and the ids of the spans that it made."""

    def __init__(self, data, has_endpoint):
        self.data, self.has_endpoint = data, has_endpoint
        self.cleanups, self.span_ids, self.problems, self.faults = [], [], [], []
        self.kept, self.files = [], []
        self.raises_at_alarm = False

    def run(self, program, log):
        for name, choice, body in program:
            log.append(name)
            getattr(self, name)(choice, body, log)
            self.check((name, choice))
        return log

    def outcome(self, program):
        log = []
        with suppress(Planned):
            self.run(program, log).append("returned")
        return log

    def check(self, after):
        span = trace.get_current_span()
        has_ended = span.get_span_context().is_valid and not span.is_recording()
        if has_ended and trace.get_current_span() is span:  # A collection may have come between.
            self.problems.append(f"the ended span {span.name} is current after {after}")

    def made(self, span):
        if span.get_span_context().is_valid:
            self.span_ids.append(f"{span.get_span_context().span_id:016x}")

    def on_alarm(self, number, frame):
        if self.raises_at_alarm:
            self.raises_at_alarm = False
            raise TimeoutError
        with sgl_otel.region("heartbeat") as span:
            self.made(span)
        signal.setitimer(signal.ITIMER_REAL, 0.001 + len(self.span_ids) % 7 / 3000)

    def note(self, choice, body, log):
        trace.get_current_span().add_event("note", {"n": choice})

    def collect(self, choice, body, log):
        gc.collect(choice % 3)

    def fail(self, choice, body, log):
        if choice % 3 == 0:
            raise Planned(choice)

    def catch(self, choice, body, log):
        try:
            self.run(body, log)
        except Planned as error:
            log.append(repr(error))

    def write(self, choice, body, log):
        for file in self.files:
            file.write(b"mine\n")

    def region(self, choice, body, log):
        with sgl_otel.region("region", {"n": choice}) as span:
            self.made(span)
            self.run(body, log)

    def generation(self, choice, body, log):
        with sgl_otel.region("asking"), sgl_otel.generation(prompt="p" * choice) as gen:
            self.made(gen.span)
            self.run(body, log)
            gen.completion("c")

    def call(self, choice, body, log, kind="region"):
        @sgl_otel.traced(kind=kind)
        def function(number):
            self.made(trace.get_current_span())
            self.run(body, log)
            return number

        log.append(function(choice))

    def tool(self, choice, body, log):
        self.call(choice, body, log, "tool")

    def finalizer(self, choice, body, log):
        class Garbage:
            def __del__(_):
                self.generation(choice % 100, [], [])
                self.cleanups.append(choice)

        garbage = Garbage()
        garbage.cycle = garbage

    def generator(self, choice, body, log):
        def items():
            with sgl_otel.region("generator") as span:
                self.made(span)
                try:
                    log.append((yield 1))
                    self.run(body, log)
                    yield 2
                finally:
                    self.region(choice, [], [])
                    self.cleanups.append(choice)

        stream = sgl_otel.traced(items)() if choice % 2 else items()
        next(stream)
        way = choice // 2 % 7
        if way == 0:
            log.append((stream.send("sent"), list(stream)))
        elif way == 1:
            with sgl_otel.region("consumer"):
                log.append(list(stream))
                self.check("a generator")
        elif way == 2:
            stream.throw(Planned("thrown"))
        elif way == 3:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(stream.close).result()
        elif way == 4:
            cycle = [stream]
            cycle.append(cycle)
        elif way == 5:
            self.kept.append(stream)

    def threads(self, choice, body, log):
        logs = [[], []]
        threads = [
            threading.Thread(target=lambda own=own: own.extend(self.outcome(body))) for own in logs
        ]
        with sgl_otel.region("threads"):
            for step in (threading.Thread.start, threading.Thread.join):
                list(map(step, threads))
        log.append(logs)

    def pool(self, choice, body, log):
        with sgl_otel.region("pool"), ThreadPoolExecutor(1 + choice % 2) as pool:
            log.append(list(pool.map(self.outcome, [body] * 2)))

    def timeout(self, choice, body, log):
        gc.disable()  # Python itself discards what a handler raises in a finalizer.
        try:
            with sgl_otel.region("timeout"):
                self.work_until_alarm(choice)
        except TimeoutError:
            log.append("timed out")
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    def work_until_alarm(self, choice):
        signal.setitimer(signal.ITIMER_REAL, 0)
        end, self.raises_at_alarm = time.monotonic() + 2, True
        signal.setitimer(signal.ITIMER_REAL, 0.0001 + choice / 50e6)
        while time.monotonic() < end:
            self.generation(choice, [], [])
            time.sleep(0)  # Python 3.10 misses a signal to another thread until the GIL moves.

    def fork(self, choice, body, log):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                self.span_ids.clear()  # The parent's spans are the parent's to account for.
                os.write(writer, repr(self.outcome(body)).encode()[:4096])
                self.report(left_open=open_span_ids())
            finally:
                os._exit(0)
        os.close(writer)
        log.append((os.waitpid(child, 0)[1], os.read(reader, 4096).decode()))
        os.close(reader)

    def file_fault(self, choice, body, log):
        fault = ("moved", "full", "deleted" if self.has_endpoint else "closed")[choice % 3]
        self.faults.append(fault)
        if fault == "moved":
            with suppress(FileNotFoundError):
                self.data.rename(f"{self.data}-{time.time_ns()}")
        elif fault == "deleted":
            shutil.rmtree(self.data, ignore_errors=True)
        elif fault == "full":
            with full_disk():
                self.generation(choice, [], [])
        else:
            with without_alarms():
                close_descriptors_in(self.data.parent)
                self.files += [open(f"own-{n}", "ab", buffering=0) for n in range(3)]  # noqa: SIM115

    def loop(self, choice, body, log):
        async def main():
            try:
                await self.run_async(body, log)
            finally:  # Whether a collected generator's cleanup is cancelled must not be chance.
                gc.collect()
                for _ in range(5):
                    await asyncio.sleep(0)

        asyncio.run(main())

    async def run_async(self, program, log):
        for name, choice, body in program:
            log.append(name)
            await getattr(self, name)(choice, body, log)
            self.check((name, choice))
        return log

    async def plain(self, choice, body, log):
        self.run(body, log)

    async def async_region(self, choice, body, log):
        async with sgl_otel.region("async") as span:
            self.made(span)
            await asyncio.sleep(0)
            await self.run_async(body, log)

    async def tasks(self, choice, body, log):
        work = [sgl_otel.traced(self.run_async)(body, []) for _ in range(2)]
        log.append(repr(await asyncio.gather(*work, return_exceptions=True)))

    async def cancel(self, choice, body, log):
        task = asyncio.ensure_future(sgl_otel.traced(self.async_region)(choice, body, log))
        try:
            for _ in range(choice % 5):
                await asyncio.sleep(0)
        finally:
            task.cancel()
            log.append(repr(await asyncio.gather(task, return_exceptions=True)))

    async def async_generator(self, choice, body, log):
        async def items():
            with sgl_otel.region("async generator") as span:
                self.made(span)
                try:
                    yield 1
                    await self.run_async(body, log)
                    yield 2
                finally:
                    await asyncio.sleep(0)
                    self.cleanups.append(choice)

        stream = sgl_otel.traced(items)() if choice % 2 else items()
        await anext(stream)
        way = choice // 2 % 6
        if way == 0:
            log.append([item async for item in stream])
        elif way == 1:
            await stream.aclose()
        elif way == 2:
            await stream.athrow(Planned("thrown"))
        elif way == 3:
            cycle = [stream]
            cycle.append(cycle)
        elif way == 4:
            self.kept.append(stream)

    def report(self, **more):
        """Leave this process's part of the result in a file."""
        signal.signal(signal.SIGALRM, lambda *_: None)
        span_ids, dropped = self.span_ids[:], sgl_otel.flush(20).dropped
        fields = {"span_ids": span_ids, "dropped": dropped, "faults": self.faults, **more}
        Path(f"report-{os.getpid()}").write_text(repr({**fields, "problems": self.problems}))


def open_span_ids():
    return list(runtime.current.outbox.journal._open) if runtime.current else []


@contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def without_alarms():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


def close_descriptors_in(folder):
    inodes = {path.stat().st_ino for path in folder.rglob("*") if path.is_file()}
    for descriptor in range(3, 256):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if status.st_ino in inodes and status.st_dev == folder.stat().st_dev:
                os.close(descriptor)
