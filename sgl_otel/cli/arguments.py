"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from sgl_otel.query.filters import Filter
from sgl_otel.query.records import STATUSES

ID_HELP = "a trace id, a span id, the start of either, a URL from Jaeger, or 'last'"


def add_source_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        help="a data folder, an export, or the URL of a Jaeger or a Tempo (default: SGL_OTEL_DIR, "
        "or the nearest .sgl-otel)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every text whole")


def add_view_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--whitespace", action="store_true", help="mark spaces, tabs and line ends in messages"
    )
    parser.add_argument(
        "--full", action="store_true", help="show long texts whole, every step and every attribute"
    )


def add_filter_arguments(
    parser: ArgumentParser, *, limit: int | None, noun: str = "regions"
) -> None:
    add = parser.add_argument
    add("--region", metavar="NAME", help="a region's name, or a glob such as 'TEXT_*'")
    add("--text", help="any recorded text, such as a prompt's or a tool's, in any case")
    add(
        "--attribute",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="an attribute, own or inherited; also 'KEY<0.5', with < <= > >= !=; may be repeated",
    )
    add("--status", choices=STATUSES)
    add("--since", metavar="TIME", help="an age such as 15m, or a time such as 2026-01-31T09:30")
    add("--until", metavar="TIME")
    add("--min-duration", metavar="DURATION", help="such as 250ms or 2s")
    add("--max-duration", metavar="DURATION")
    newest = f"the newest so many {noun}, or 'all' (default: {limit or 'all'})"
    add("--limit", type=_limit, default=limit, help=newest)
    add_source_arguments(parser)


def add_price_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--prices",
        metavar="FILE",
        help='your own, in US dollars for a million tokens: {"my-model": {"input": 0.2, '
        '"output": 0.6}} (default: SGL_OTEL_PRICES)',
    )


def read_filter(args: Namespace) -> Filter:
    return Filter.parse(
        args.region,
        text=args.text,
        attributes=args.attribute,
        status=args.status,
        since=args.since,
        until=args.until,
        min_duration=args.min_duration,
        max_duration=args.max_duration,
    )


def key_and_value(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    if not key or not equals:
        raise ArgumentTypeError(f"{argument!r} is not KEY=VALUE, such as user.tier=free")
    return key, value


def _limit(argument: str) -> int | None:
    if argument != "all" and not (argument.isdecimal() and int(argument) > 0):
        raise ArgumentTypeError(f"{argument!r} is not a number from 1 up, or 'all'")
    return None if argument == "all" else int(argument)
