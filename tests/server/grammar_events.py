"""An SGLang plugin for tests: it lifts the time limit, and logs events in the server's folder."""

from sgl_otel.grammar import compiler
from sgl_otel.grammar.worker.pool import CompileWorker


def log(name, schema, line):
    """Only for the schema that never compiles, so that no other test's requests show."""
    if "(a|aa)+" in schema:
        with open(name, "a") as file:
            file.write(f"{line}\n")


def register():
    compiler.DEFAULT_TIMEOUT = 600  # The backend, which reads it, is imported later.
    compile_, wait_for = CompileWorker.compile, compiler._Compilation.wait_for

    def logged_compile(worker, job, vocabulary, deadline, on_phase):
        def logged_phase(*phase):
            on_phase(*phase)
            log("taken", job.schema, worker._process.pid)

        return compile_(worker, job, vocabulary, deadline, logged_phase)

    def logged_wait(job, pending):
        log("waiting", job.schema.text, "a caller")
        return wait_for(job, pending)

    CompileWorker.compile, compiler._Compilation.wait_for = logged_compile, logged_wait
