"""`sgl-otel dump`: read and compare tensor dumps, and control the processes that write them."""

from argparse import ArgumentParser, Namespace

from sgl_otel.cli.dump.compare import run_diff, run_verify
from sgl_otel.cli.dump.control import run_save, run_set
from sgl_otel.cli.dump.selftest import run_selftest
from sgl_otel.cli.dump.show import run_show

_ACTIONS = {
    "show": run_show,
    "diff": run_diff,
    "verify": run_verify,
    "selftest": run_selftest,
    "save": run_save,
    "set": run_set,
}
_TARGET = "a dump's path or URI, a run's folder, or an ID"


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", dest="action", required=True)

    show = actions.add_parser("show", help="summarise each tap of one step")
    show.add_argument("target", metavar="DUMP", help=_TARGET)
    show.add_argument(
        "--step", type=int, help="of several (default: the first with NaN or Inf, else the last)"
    )
    show.add_argument("--rank", type=int, help="of several")
    show.add_argument("--request", metavar="ID", help="only this request's rows")
    show.add_argument(
        "--token", type=int, metavar="N", help="the step that made output token N, counted from 0"
    )

    diff = actions.add_parser("diff", help="name the first tap at which two runs differ")
    diff.add_argument("a", metavar="A", help=f"the reference: {_TARGET}")
    diff.add_argument("b", metavar="B", help="what to check against it")
    diff.add_argument("--rtol", type=float, help="compare by element, with this relative tolerance")
    diff.add_argument("--atol", type=float, help="compare by element, with this absolute tolerance")
    for side in "ab":
        diff.add_argument(
            f"--source-{side}", metavar="SOURCE", help=f"where to find {side.upper()}'s ID"
        )

    verify = actions.add_parser("verify", help="check a served request against transformers")
    verify.add_argument("target", metavar="ID", help=_TARGET)
    verify.add_argument(
        "--model", metavar="NAME_OR_FOLDER", help="the checkpoint (default: the served one)"
    )
    verify.add_argument("--device", default="cpu", help="where transformers runs (default: cpu)")
    verify.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own Python code"
    )

    for reader in (show, diff, verify):
        reader.add_argument("--root", help="the folder or URL that the dumps were copied to")
        reader.add_argument("--source", help="where to find IDs (default: SGL_OTEL_DIR)")
    for comparer in (diff, verify):
        comparer.add_argument("--all", action="store_true", help="list every tap's error")

    selftest = actions.add_parser("selftest", help="check capture and replay on this machine")
    selftest.add_argument(
        "--device", choices=("cuda", "cpu"), help="default: cuda, if there is one"
    )
    selftest.add_argument(
        "--no-timing", action="store_true", help="skip the measurement of overhead on a GPU"
    )

    save = actions.add_parser("save", help="write the recent steps of running processes")
    change = actions.add_parser("set", help="change the options of running processes")
    change.add_argument("settings", nargs="+", metavar="NAME=VALUE")
    for action in (save, change):
        action.add_argument("--source", help="their data folder (default: SGL_OTEL_DIR)")

    for action in (show, diff, verify, selftest, save, change):
        action.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> int:
    return _ACTIONS[args.action](args)
