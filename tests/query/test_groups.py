"""`sgl-otel diff --region NAME --by KEY`."""

import json

import pytest

import sgl_otel
from tests.support.conversations import call, prose, system, tool, user
from tests.support.deploys import LOST_LINE, record_release


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deploy")
    sgl_otel.configure(directory=directory)
    record_release("a", 120)
    record_release("b", 120, is_changed=True)
    sgl_otel.shutdown()
    return directory


def findings(cli, *flags):
    done = cli("diff", "--json", *flags)
    found = json.loads(done.out)["findings"]
    assert done.status == bool(found)
    return found


def test_the_changes_of_a_deploy_come_first_each_with_whom_it_affects(deploy, cli):
    flags = ("--region", "SUPPORT", "--by", "release", "--source", deploy)
    assert {
        (*each["was"], *each["now"]): each["affects"] for each in findings(cli, *flags)[:3]
    } == {
        ("small-1", "small-2"): None,
        ("3", "6"): None,
        (LOST_LINE,): {"plan": ["free"]},
    }
    shown = cli("diff", *flags).out
    assert "missing in every run of release=b with plan=free" in shown
    assert len(shown.splitlines()) < 40
    assert "seed" not in shown


def test_two_halves_of_one_release_have_no_finding(deploy, cli):
    assert findings(cli, "--by", "half", "--attribute", "release=b", "--source", deploy) == []


def test_a_time_splits_the_runs_too(deploy, cli):
    first = sgl_otel.search("SUPPORT", deploy, 120)[-1].start.isoformat()
    assert findings(cli, "--by", first, "--source", deploy)[0]["groups"][0].startswith("before")


def test_a_condition_sets_a_few_runs_against_the_rest(tracing, cli):
    for number in range(80):
        is_bad = number % 13 == 0
        chunk = f"Returns take {14 if is_bad else 30} days."
        with sgl_otel.region("R", {"score": 0.1} if is_bad else {}):
            result = json.dumps([{"text": each} for each in (prose(20, number), chunk)])
            call([system("Be brief."), {"role": "tool", "content": result}])
    (found,) = findings(cli, "--region", "R", "--by", "score<0.5")
    assert found["groups"] == ["the rest", "score<0.5"]
    assert ("30 days" in found["was"][0], "14 days" in found["now"][0]) == (True, True)


def test_a_change_in_a_line_that_also_varies_is_found_and_told_once(tracing, cli):
    for release, (greeting, tools) in enumerate([("Hello", "ab"), ("Howdy", "ac")]):
        for number in range(20):
            with sgl_otel.region("R", {"release": release}):
                text = f"{greeting} customer {release}{number}. Today is {prose(10, number)}"
                call([system(text), user("hi")], tools=[tool(name) for name in tools])
    assert sorted((*each["was"], *each["now"]) for each in findings(cli, "--by", "release")) == [
        ("Hello customer ⟨n⟩.", "Howdy customer ⟨n⟩."),
        ("b", "c"),
    ]


def test_a_date_that_moves_on_within_both_groups_is_left_out_and_a_plans_new_limit_is_not(
    tracing, cli
):
    for number in range(160):
        day, plan = number // 40, ["free", "pro"][number % 2]
        limit = 50 if plan == "pro" else 5 if day > 1 else 10
        with sgl_otel.region("R", {"release": day // 2, "day": day}):
            text = (
                f"Today is {['Monday', 'Friday'][day % 2]}, 2026-01-1{day}.\nAt most {limit} items."
            )
            call([system(text)], attributes={"plan": plan})
    (found,) = findings(cli, "--by", "release")
    assert (found["now"], found["affects"]) == (["At most 5 items."], {"plan": ["free"]})


@pytest.mark.parametrize(
    ("by", "message"),
    [("relase", "in one group (no relase)"), ("user.id", "with a condition"), ("a<b", "a number")],
)
def test_a_key_that_makes_no_useful_groups_is_named(deploy, cli, by, message):
    done = cli("diff", "--by", by, "--source", deploy)
    assert (done.status, message in done.err) == (2, True)


def test_one_run_makes_no_groups(deploy, cli):
    assert "only one run" in cli("diff", "--by", "release", "--limit", 1, "--source", deploy).err
