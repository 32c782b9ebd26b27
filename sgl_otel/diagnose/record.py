"""What an engine really used for one prompt, and what it gave back.

The plugins fill in all that they have, whatever the privacy settings, since the server's own checks
read it. `storage` decides what is written: the fields named `text` and `files` only with prompts
on, those named `tokens` only if nothing is redacted either, and the rest always. So no other field
may hold a caller's text or ids. Fields marked "derived" are filled in by `served.ServedModel`.
"""

from typing import Any, Literal

from msgspec import Struct

Source = Literal["request", "model", "server"]
Message = dict[str, Any]
"""In the form of OpenAI's chat API."""


class _Part(Struct, omit_defaults=True):
    pass


class Server(Struct, omit_defaults=True, frozen=True):
    """The same for every request of one process."""

    engine: str
    version: str | None = None
    replica: str | None = None
    """Host and process."""
    model: str | None = None
    """The checkpoint, as a folder or a name on the Hugging Face Hub."""
    revision: str | None = None
    tokenizer: str | None = None
    """Where the tokenizer came from, if not from `model`."""
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    quantization: str | None = None
    tensor_parallel: int = 1
    speculation: str | None = None
    context_length: int | None = None
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    model_type: str | None = None
    """Derived, as are the rest."""
    vocabulary_size: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    """The tokenizer's. `Record.end_ids` has all that end an answer."""
    tokenizer_digest: str | None = None
    config_digest: str | None = None


class Files(_Part):
    """What the server had loaded, so that a difference from the reference can be named. Derived."""

    template: str | None = None
    template_tokens: dict[str, str] = {}
    """The tokenizer's variables for it, such as `bos_token`."""
    config: dict[str, Any] = {}
    """After the server's overrides."""
    generation_config: dict[str, Any] = {}
    tokenizer: dict[str, Any] = {}
    """`tokenizer.json` as loaded, without its vocabulary."""


class ToolCall(_Part):
    name: str = ""
    arguments: str = ""


class ParsedReply(_Part):
    """One choice as the client got it. A stream's deltas are joined."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []


class Delivered(_Part):
    """What the parsers found: sizes in characters, and the number of calls."""

    content: int = 0
    reasoning: int = 0
    tool_calls: int = 0


class ChoiceText(_Part):
    raw: str | None = None
    """From the engine's detokenizer, before the parsers. A stop string may be cut already."""
    reply: ParsedReply | None = None
    """None where no parser could run, as in an offline engine."""
    stop_string: str | None = None
    """The string or pattern that ended it."""
    spelled: str | None = None
    """Derived: all the output's ids, decoded at once and with special tokens."""


class ChoiceTokens(_Part):
    ids: list[int] = []
    """With the token that ended it."""
    logprobs: bytes = b""
    """An entry for each id, which `_core.logprobs.unpack` reads."""


class ChoiceRecord(_Part):
    """One sample of the prompt."""

    id: str = ""
    """The engine's id for it."""
    finish_reason: str | None = None
    """The engine's: `stop`, `length`, `abort` or another. None if it never finished."""
    delivered_reason: str | None = None
    """The finish reason that the client got."""
    stopped_by: Literal["token", "string", "regex"] | None = None
    stop_id: int | None = None
    """With `stopped_by="token"`, which one."""
    stop_is_word: bool = False
    """Derived: that token is ordinary text, and no control token."""
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    retractions: int = 0
    batch_size: int | None = None
    """Of the largest batch that it ran in."""
    valid: bool | None = None
    """Whether it met its JSON schema, if that has been checked already."""
    delivered: Delivered | None = None
    """Derived."""
    text: ChoiceText | None = None
    tokens: ChoiceTokens | None = None


class RequestText(_Part):
    messages: list[Message] | None = None
    """As received. None for a plain prompt."""
    tools: list[dict[str, Any]] = []
    """As received, in the form of OpenAI's chat API."""
    template_arguments: dict[str, Any] = {}
    """All that the template was given besides messages and tools, with the server's defaults."""
    rendered: str | None = None
    """The text that went to the tokenizer, if the engine made one: a plain prompt, or a chat's."""
    prompt: str | None = None
    """Derived: the final ids, decoded with special tokens."""
    stop: list[str] = []
    """The stop strings in effect."""
    requested_stop: list[str] = []
    """Those that the caller sent."""
    grammar: Any = None
    """The schema, pattern or grammar that was compiled. A schema may be JSON text."""
    requested_schema: Any = None
    """The JSON schema as the caller sent it, whether or not the engine applied it."""


class RequestTokens(_Part):
    prompt: list[int] = []
    """As the model got them: after BOS and truncation."""
    logit_bias: dict[int, float] = {}
    special: dict[int, str] = {}
    """Derived: the text of each added token that the prompt, an output or the template has."""


class ServerFinding(_Part):
    """The first fault that the server's own checks found."""

    stage: str
    kind: str
    choice: int = 0
    message: int | None = None
    token: int | None = None


class Record(_Part):
    """One prompt of a request. Parameters have the names of OpenAI's API, or else transformers'."""

    server: Server | None = None
    """None in a record that was made from a client's trace."""
    route: str | None = None
    chat: bool = False
    """Whether the server rendered messages."""
    stream: bool = False

    parameters: dict[str, Any] = {}
    """Those in effect: `temperature` (0 if greedy), `top_p`, `top_k`, `min_p`, `seed`, `n`, the
    three penalties, `max_tokens`, `min_tokens`, `stop_token_ids`, `ignore_eos`,
    `skip_special_tokens`, `include_stop_str_in_output`, `truncate_prompt_tokens`,
    `add_special_tokens`, `add_generation_prompt`, `continue_final_message`, `echo`, `tool_choice`
    (`none`, `auto`, `required` or `named`), `parallel_tool_calls`, `include_reasoning`. For
    `stop`, `logit_bias`, `bad_words` and `logits_processors`, only how many. An engine's own
    default may be left out."""
    sources: dict[str, Source] = {}
    """Who set each parameter. One that is not here has the engine's neutral default."""
    requested: dict[str, Any] = {}
    """The caller's own values, by the same names."""
    ignored: list[str] = []
    """Fields of the request that the server does not know."""
    template_arguments: list[str] = []
    """The names of those that the caller sent, `reasoning_effort` included."""
    end_ids: list[int] = []
    """Every token that would have ended the answer."""
    grammar: str | None = None
    """Its kind: `json_schema`, `json_object`, `regex`, `ebnf`, `choice` or `structural_tag`."""
    adapter: str | None = None
    media: int = 0
    """How many images, videos and sounds the prompt has."""

    received_tokens: int | None = None
    """The prompt's length before truncation."""
    truncated: bool = False
    """For an engine that tells that it cut the prompt, but not from what length."""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None
    """The status code or the type of the error, if the request failed."""
    choices: list[ChoiceRecord] = []

    template_digest: str | None = None
    """Derived, as are the next two."""
    checked: bool = False
    """Whether the server's own checks ran."""
    finding: ServerFinding | None = None

    text: RequestText | None = None
    tokens: RequestTokens | None = None
    files: Files | None = None
