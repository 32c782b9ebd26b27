"""`sgl-otel search`, `show` and `tail`."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from itertools import takewhile

import pytest
from rich.cells import cell_len

import sgl_otel
from sgl_otel.spans.generations import start_generation
from sgl_otel.spans.regions import start_region
from sgl_otel.spans.span import start_span
from tests.support import programs
from tests.support.conversations import assistant, call, user

MS = 10**6
HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b1m\r\u202e[bold red]x[/] [link=y]z :smile: \ud800"


def record(name="R", prompt="p", completion="c", **options):
    with sgl_otel.region(name) as region, sgl_otel.generation("g", prompt=prompt) as generation:
        generation.completion(completion, **options)
    return region.trace_id


def test_search_lists_a_region_with_its_trace_id_prompt_and_completion(source, recent, cli):
    (found,) = sgl_otel.search("TEXT_QA", source)
    done = cli("search", "--region", "TEXT_QA", "--source", source, "--since", recent)
    heading, *rest = done.out.splitlines()
    assert (done.status, done.err) == (0, "")
    assert re.fullmatch(rf"[-\d]+ [:\d]+  {found.trace_id}  TEXT_QA  [.\d]+ .?s  1 dump", heading)
    assert rest == ["  prompt      Q: Capital of France?↵A:", "  completion   Paris"]


def test_json_exports_whole_pairs_and_says_whether_the_list_is_cut(source, cli):
    done = cli("search", "--region", "TEXT_*", "--limit", "1", "--json", "--source", source)
    exported = json.loads(done.out)
    (pair,) = exported["regions"][0]["generations"]
    assert pair["prompt"] == "x" * 59_995 + "straddling" + "鳥" * 100_000
    assert pair["completion"] == "y" * 600_000 + "buried" + "y" * 600_000
    assert exported["complete"] is False
    assert "More regions match than the 1 listed" in done.err


def test_every_filter_has_a_flag(corpus, cli):
    flags = "--attribute even=true --status ok --since 1d --until 1s --limit all --json"
    flags += " --min-duration 100ms --max-duration 0.15 --region M*"
    regions = json.loads(cli("search", "--source", corpus, *flags.split()).out)["regions"]
    assert [each["attributes"]["number"] for each in regions] == list(range(150, 99, -2))


def test_a_text_search_shows_the_match_however_deep_it_lies(corpus, cli):
    assert "yyyburiedyyy" in cli("search", "--source", corpus, "--text", "BURIED").out


@pytest.mark.parametrize("asked", ["text_qa", "TEXT_QQ", "_QA"])
def test_an_unknown_region_gets_one_line_with_near_names(source, cli, asked):
    done = cli("search", "--region", asked, "--source", source)
    (line,) = done.err.splitlines()
    assert (done.status, done.out) == (2, "")
    assert f"no region named '{asked}'" in line
    assert "did you mean 'TEXT_QA'" in line


def test_a_known_region_that_fails_a_filter_is_not_an_error(source, cli):
    done = cli("search", "--region", "TEXT_QA", "--status", "error", "--source", source)
    assert (done.status, done.out) == (0, "")
    assert "passes every filter" in done.err


def test_a_region_that_is_still_running_is_pointed_to(tracing, cli):
    with sgl_otel.region("RUNNING") as region:
        sgl_otel.generation("g", prompt="so far").end()
        assert f"sgl-otel show {region.trace_id}" in cli("search", "--region", "RUNNING").err
        assert "so far" in cli("show", region.trace_id).out


def test_an_empty_folder_says_what_to_do(tmp_path, cli):
    assert "sgl-otel demo" in cli("search", "--source", tmp_path).err
    assert "once it has ended" in cli("search", "--region", "R", "--source", tmp_path).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search --limit 0", "not a number from 1 up"),
        ("search --attribute tier", "not KEY=VALUE"),
        ("search --since noon", "since must be an age"),
        ("show ../../x", "is not a trace id"),
        (f"show {'f' * 32}", "no trace ffff"),
    ],
)
def test_bad_input_gets_one_line(source, cli, arguments, message):
    done = cli(*arguments.split(), "--source", source)
    (line,) = done.err.splitlines()
    assert done.status == 2
    assert message in line


def test_show_takes_the_start_of_an_id_unless_it_is_ambiguous(source, cli):
    found = sgl_otel.search("MANY", source)
    firsts = [each.trace_id[0] for each in found]
    assert found[0].trace_id in cli("show", found[0].trace_id[:10].upper(), "--source", source).out
    assert "more than one" in cli("show", max(firsts, key=firsts.count), "--source", source).err


def test_show_draws_the_way_from_prompt_to_tensor(tracing, cli):
    def child(parent, name, start, length, attributes=None):
        span = start_span(name, attributes, parent=parent.context, start_ns=(10**6 + start) * MS)
        if name == "graph.step" and start == 508:
            span.fail("NaN in layers.3.mlp")
        span.end((10**6 + start + length) * MS)
        return span

    region = start_region("TEXT_QA", {"user.tier": "free"}, start_ns=10**6 * MS)
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Two\nlines"}]
    gen = start_generation(
        "a", prompt=prompt, model="m", parent=region.context, start_ns=10**6 * MS
    )
    grammar = {"engine": "outlines", "cache": "miss", "unenforced": ["/age maximum"]}
    compiled = child(
        gen.span, "grammar.compile", 1, 300, {f"sgl.grammar.{k}": v for k, v in grammar.items()}
    )
    child(compiled, "grammar.index", 2, 250)
    for step in range(10):
        child(gen.span, "graph.step", 500 + step, 1, {"sgl.dump.uri": f"file:///d/{step}"})
    gen.completion('{"age": 3}', "stop")
    gen.end((10**6 + 1500) * MS)
    region.end((10**6 + 2000) * MS)

    assert cli("show", region.trace_id).out.splitlines()[1:] == [
        "TEXT_QA  2.00 s",
        "│  user.tier   free",
        "└─ gen a  1.50 s  m · finish stop",
        "   │  system      Be brief.",
        "   │  user        Two",
        "   │              lines",
        '   │  completion  {"age": 3}',
        "   ├─ grammar.compile  300 ms  outlines · cache miss",
        "   │  │  unenforced  /age maximum",
        "   │  └─ grammar.index  250 ms",
        "   ├─ graph.step  1.0 ms",
        "   │     dump        file:///d/0",
        "   ├─ graph.step  1.0 ms",
        "   │     dump        file:///d/1",
        "   ├─ … 5 more graph.step  5.0 ms in all, slowest 1.0 ms  (--full lists them)",
        "   ├─ graph.step  1.0 ms",
        "   │     dump        file:///d/7",
        "   ├─ graph.step  1.0 ms  error",
        "   │     dump        file:///d/8",
        "   │     error       NaN in layers.3.mlp",
        "   └─ graph.step  1.0 ms",
        "         dump        file:///d/9",
    ]
    assert cli("show", region.trace_id, "--full").out.count("─ graph.step") == 10
    assert len(json.loads(cli("show", region.trace_id, "--json").out)["spans"]) == 14


def test_whitespace_is_made_visible_on_request(tracing, cli):
    trace_id = record(prompt="A: \t\xa0\u200b\r\n\n")
    assert "A:·→\\xa0\\u200b\\r↵\n" in cli("show", trace_id, "--whitespace").out
    assert "·" not in cli("show", trace_id).out


def test_a_long_text_is_shortened_aloud_unless_it_is_wanted_in_full(tracing, cli):
    prompt = f"start{'x' * 100_000}end"
    trace_id = record(prompt=prompt)
    short = cli("show", trace_id).out
    assert re.search(r"startx+\n +… 97,008 characters not shown: use --full …\n +x+end", short)
    assert prompt in cli("show", trace_id, "--full").out


def test_on_a_terminal_text_wraps_at_spaces_and_links_do_not_wrap(tracing, cli, monkeypatch):
    link = f"file:///{'deep/' * 30}step.safetensors"
    with sgl_otel.region("R", {"sgl.dump.uri": link}) as region:
        record(prompt="seven  " * 20, completion="鳥" * 100)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "72"}.items():
        monkeypatch.setenv(name, value)
    out = re.sub(r"\x1b\[[\d;]+m", "", cli("show", region.trace_id).out)
    assert (out.count("seven"), out.count("鳥"), out.count(link)) == (20, 100, 1)
    assert all(cell_len(line) <= 72 for line in out.splitlines() if link not in line)


def test_tool_calls_and_images_are_shown_and_searched(tracing, cli):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    parts = [{"type": "text", "text": "Look:"}, {"type": "image_url", "image_url": "cat.png"}]
    prompt = [{"role": "user", "content": parts}]
    trace_id = record(prompt=prompt, completion=None, message={"tool_calls": [call]})
    shown = cli("show", trace_id).out
    assert 'tool call   {"name": "weather", "arguments": {"city": "Oslo"}}' in shown
    assert "Look:" in shown
    assert "cat.png" in shown
    assert trace_id in cli("search", "--text", "oslo").out


def test_instructions_and_choices_in_attributes_are_shown(tracing, cli):
    attributes = {
        "gen_ai.system_instructions": [{"type": "text", "content": "Talk like a pirate."}],
        "sgl.select.choices": ["aye", "nay"],
    }
    with sgl_otel.region("R") as region:
        sgl_otel.generation("g", prompt="Well?", attributes=attributes).end()
    shown = cli("show", region.trace_id).out
    assert re.search(
        r"instructions +Talk like a pirate.\n +prompt +Well.\n +choices +aye, nay", shown
    )
    assert region.trace_id in cli("search", "--text", "pirate").out


@pytest.mark.slow
def test_a_trace_deeper_than_pythons_stack_is_drawn(tracing, cli):
    with sgl_otel.region("R") as region:
        span = region
        for _ in range(1100):
            span = start_span("deeper", parent=span.context)
            span.end()
    assert cli("show", region.trace_id).out.count("deeper") == 1100


@pytest.mark.parametrize(
    "flags", ["search", "search --json", "search --text 2J", "show", "show --full"]
)
def test_recorded_text_stays_text_on_a_terminal(tmp_path, cli, monkeypatch, flags):
    sgl_otel.configure(directory=tmp_path, service_name=HOSTILE[:-1])
    with contextlib.suppress(ValueError), sgl_otel.region(HOSTILE, {HOSTILE: HOSTILE}) as region:
        record(HOSTILE, [{"role": HOSTILE, "content": HOSTILE}], HOSTILE, finish_reason=HOSTILE)
        start_span(HOSTILE, {"sgl.dump.uri": HOSTILE}).end()
        raise ValueError(HOSTILE)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "400"}.items():
        monkeypatch.setenv(name, value)

    out = cli(*flags.split(), *[region.trace_id] * flags.startswith("show")).out
    plain = re.sub(r"\x1b\[[\d;]+m", "", out)
    assert plain.replace("\n", "").isprintable()
    assert "[bold red]x[/] [link=y]z :smile:" in plain


@contextlib.contextmanager
def following(*arguments):
    command = [sys.executable, "-m", "sgl_otel", "tail", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            assert "Following" in process.stderr.readline()
            yield process.stdout
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "")
        assert process.returncode == 0


@pytest.mark.slow
def test_tail_shows_a_generation_while_its_region_is_still_open(tmp_path):
    with following("--source", tmp_path / "not yet") as output:
        sgl_otel.configure(directory=tmp_path / "not yet")
        with sgl_otel.region("LIVE"):
            with sgl_otel.generation("g", prompt="now?") as generation:
                generation.completion("now.")
            heading, prompt, completion = (output.readline().split() for _ in range(3))
            assert (heading[3:5], prompt[1], completion[1]) == (["gen", "g"], "now?", "now.")
        assert output.readline().split()[2] == "LIVE"


@pytest.mark.slow
def test_tail_gives_only_what_is_new_in_a_chat_whose_turns_are_separate_traces(tmp_path):
    with following("--source", tmp_path) as output:
        sgl_otel.configure(directory=tmp_path)
        history, ids = [], []
        for turn in range(250):  # More than it remembers.
            history.append(user(f"question-{turn}."))
            with sgl_otel.region("TURN"):
                ids.append(call(history[-9:], f"answer-{turn}."))
            history.append(assistant(f"answer-{turn}."))
        record("END")
        shown = "".join(takewhile(lambda line: " END " not in line, output))
    assert [shown.count(f"question-{turn}.") for turn in range(250)] == [1] * 250
    assert f"{ids[-2][:8]} chat m" in shown
    assert f"as in {ids[-2][:8]}" in shown


@pytest.mark.slow
def test_tail_reports_a_process_that_dies(tmp_path):
    with following("--source", tmp_path, "--json") as output:
        dies = "import os, sgl_otel as s; s.configure(); s.region('DIES'); os._exit(0)"
        programs.script(dies, env={"SGL_OTEL_DIR": tmp_path})
        span = json.loads(output.readline())
        assert (span["name"], span["status"]) == ("DIES", "unfinished")


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.slow
def test_tail_gives_only_what_is_new_and_matches(own_jaeger, tmp_path, remote):
    sgl_otel.configure(directory=tmp_path, endpoint=own_jaeger.otlp_http)
    record("TAIL 0", "old")
    sgl_otel.flush()
    source = own_jaeger.query_url if remote else tmp_path
    with following("--source", source, "--region", "TAIL *", "--json") as output:
        for name in ("TAIL 1", "TAIL 2"):
            record("OTHER")
            record(name, f"new for {name}")
            generation, region = (json.loads(output.readline()) for _ in range(2))
            assert (generation["prompt"], region["name"]) == (f"new for {name}", name)
