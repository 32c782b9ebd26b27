"""What a comparison returns."""

from collections.abc import Iterator
from dataclasses import dataclass

_FEWEST_TOKENS = 4


@dataclass(frozen=True)
class Divergence:
    """One tap that differs by more than noise. Its step, rank and rows are numbered as in B."""

    key: str
    name: str
    layer: int | None
    step: int
    rank: int
    reason: str
    """One of "values", "non-finite", "shape" and "statistics"."""
    detail: str
    row: int | None
    rows: tuple[int, ...]
    request: str | None
    index: tuple[int, ...]
    """The worst element of `row`, which the absolute and relative errors are those of."""
    count: int
    absolute_error: float | None
    relative_error: float | None
    a: str
    b: str
    position: int | None = None
    evidence: str = ""
    """Why this is not noise."""

    def __str__(self) -> str:
        place = [] if self.layer is None else [f"layer {self.layer}"]
        place.append(self.key.removeprefix(f"layers.{self.layer}."))
        if self.row is not None:
            place.append(f"row {self.row}")
        text = f"{', '.join(place)}, step {self.step}, rank {self.rank}: {self.detail}"
        if self.absolute_error is None:
            return text
        relative = "infinite" if self.relative_error is None else f"{self.relative_error:.3g}"
        return f"{text} (absolute error {self.absolute_error:.3g}, relative {relative})"


@dataclass(frozen=True)
class TapError:
    """One tap's relative L2 errors, over the rows that were compared."""

    key: str
    name: str
    layer: int | None
    section: str | None
    """Which part of a fused projection."""
    rows: int
    median: float
    worst: float
    noise: float
    """The median that rounding and the earlier taps explain."""
    in_fault: float | None = None
    """The median over the rows of the first divergence."""


@dataclass(frozen=True)
class TokenDivergence:
    """The first position at which a request has different tokens in the two runs."""

    request: str | None
    position: int
    in_prompt: bool
    token_a: int
    token_b: int
    text_a: str | None
    text_b: str | None
    margin_a: float | None = None
    """By how much A's logits preferred A's token to B's, if logits were tapped."""
    margin_b: float | None = None
    implausible: str | None = None
    """The side, A or B, whose token is explained neither by a tie nor by another seed."""

    def __str__(self) -> str:
        sides = (
            ("A", self.token_a, self.text_a, self.margin_a),
            ("B", self.token_b, self.text_b, self.margin_b),
        )
        tokens = ", ".join(
            (f"{side} has token {token}" if text is None else f"{side} has {text!r} ({token})")
            + ("" if margin is None else f" by a logit margin of {margin:.3g}")
            for side, token, text, margin in sides
        )
        what = "the prompts differ" if self.in_prompt else "the sampled tokens part"
        return f"{what} at position {self.position}, where comparing stops: {tokens}"


@dataclass(frozen=True)
class Coverage:
    """How much was compared, and against what."""

    against: str = ""
    """Empty if one program ran both sides."""
    tokens: int = 0
    total_tokens: int = 0
    """All that B's requests hold, cached ones included. Both are 0 if steps were paired whole."""
    layers: int = 0
    total_layers: int | None = None
    logits: bool = False

    def __str__(self) -> str:
        tokens = f"{self.tokens} of {self.total_tokens} tokens"
        layers = f"{self.layers} of {self.total_layers}" if self.total_layers else self.layers
        parts = [tokens] * bool(self.total_tokens)
        parts += [f"{layers} layers"] * bool(self.layers or self.total_layers)
        parts.append("the logits" if self.logits else "no logits")
        return f"({', '.join(parts)}) against {self.against}"


@dataclass(frozen=True)
class Comparison:
    steps: int
    """Pairs of steps compared."""
    taps: int
    """Pairs of tensors compared."""
    diverging_steps: int
    divergences: tuple[Divergence, ...]
    """Each tap's earliest divergence on each rank, by step and then in execution order."""
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    steps_only_in_a: tuple[str, ...]
    steps_only_in_b: tuple[str, ...]
    frozen: tuple[str, ...]
    """Taps that never change in the graph's steps, although they do in the eager ones."""
    skipped: tuple[str, ...]
    """Taps that a side failed to record, each with the reason."""
    errors: tuple[TapError, ...] = ()
    """In execution order."""
    paired_by: str = "step"
    """Or "token"."""
    rows: int = 0
    """Pairs of rows compared."""
    partings: tuple[TokenDivergence, ...] = ()
    not_compared: tuple[str, ...] = ()
    """Taps that could not be lined up, each with the reason."""
    dropped: int = 0
    """Steps that a side lost."""
    statistics_only: bool = False
    notes: tuple[str, ...] = ()
    """What limits the verdict."""
    coverage: Coverage = Coverage()
    shared_nan: tuple[str, ...] = ()
    """Taps in which both sides hold NaN or an overflow."""
    faults: tuple[str, ...] = ()
    """What is wrong outside the taps, such as a lost layer."""
    doubts: tuple[str, ...] = ()
    """What else rules out an all-clear."""

    @property
    def first_divergence(self) -> Divergence | None:
        return self.divergences[0] if self.divergences else None

    @property
    def first_difference(self) -> str | None:
        """The first tap that is not bit-identical."""
        return next((error.key for error in self.errors if error.worst), None)

    @property
    def ok(self) -> bool:
        """Whether both sides recorded the same inputs and taps, and all agree within noise."""
        return bool(self.taps) and not self.divergences and not [*self._faults(), *self._gaps()]

    def __str__(self) -> str:
        if self.first_divergence is not None:
            caveat = "; only statistics were compared, so the cause may be earlier"
            return f"first divergence: {self.first_divergence}" + caveat * self.statistics_only
        what = "the statistics of " if self.statistics_only else ""
        verdict = f"no divergence in {what}{self.taps} tensors of {self.steps} steps"
        verdict += f" {self.coverage}" if self.coverage.against else ""
        if wrong := " and ".join(self._faults()):
            verdict = f"{wrong}; otherwise {verdict}"
        if gaps := " and ".join(self._gaps()):
            gaps = f", but {gaps}" if self.taps else f": {gaps}"
        remarks = [str(parting) for parting in self.partings[:1]]
        if self.statistics_only:
            remarks.append("no values were compared")
        return "; ".join([(verdict if self.taps else "nothing was compared") + gaps, *remarks])

    def _faults(self) -> Iterator[str]:
        """What is wrong although no tap diverges."""
        if self.shared_nan:
            yield f"both sides hold NaN or Inf, first in {self.shared_nan[0]}"
        if side := next(filter(None, (each.implausible for each in self.partings)), None):
            yield f"{side} took a token that its own logits hardly allow"
        yield from self.faults

    def _gaps(self) -> Iterator[str]:
        yield from self.doubts
        if self.dropped:
            yield f"{self.dropped} steps were dropped"
        if self.steps_only_in_a or self.steps_only_in_b:
            yield "some steps are missing from one side"
        if self.only_in_a or self.only_in_b or self.skipped:
            yield "some taps are missing from one side"
        if self.frozen:
            yield "some taps are frozen"
        if any(parting.in_prompt for parting in self.partings):
            yield "the runs had different inputs"
        elif 0 < self.coverage.tokens < min(_FEWEST_TOKENS, self.coverage.total_tokens / 2):
            yield "that is too few of the tokens to tell"
