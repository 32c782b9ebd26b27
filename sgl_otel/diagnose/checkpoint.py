"""The reference's small files: its configs, chat template and tokenizer. It needs no torch."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sgl_otel._core.errors import SettingError, require

_SMALL_FILES = ["*.json", "*.jinja"]
_NEEDED_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


class Checkpoint:
    def __init__(self, name: str, folder: Path, *, is_served: bool) -> None:
        self.name = name
        """As the user or the server gave it. A name on the Hub may have no weights in `folder`."""
        self.folder = folder
        self.is_served = is_served
        """It is the server's own checkpoint, so a fault in its files cannot be seen."""

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._json("config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._json("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self._json("tokenizer_config.json")

    @cached_property
    def template_tokens(self) -> dict[str, str]:
        """The variables that transformers gives a template, such as `bos_token`."""
        settings = {**self._json("special_tokens_map.json"), **self.tokenizer_config}
        texts = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token")
        }
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def template(self, has_tools: bool) -> str | None:
        found = self._templates
        return (found.get("tool_use") if has_tools else None) or found.get("default")

    @cached_property
    def _templates(self) -> dict[str, str]:
        files = {"default": "chat_template", "tool_use": "additional_chat_templates/tool_use"}
        paths = {name: self.folder / f"{stem}.jinja" for name, stem in files.items()}
        if paths["default"].is_file():
            return {name: path.read_text("utf-8") for name, path in paths.items() if path.is_file()}
        key = "chat_template"
        given = self.tokenizer_config.get(key) or self._json(f"{key}.json").get(key) or []
        if isinstance(given, str):
            return {"default": given}
        return {each["name"]: each["template"] for each in given}

    @cached_property
    def end_ids(self) -> set[int]:
        """Every token that one of its files names as an end of the answer."""
        ids: set[int] = set()
        for config in (self.generation_config, self.config, self.config.get("text_config") or {}):
            named = config.get("eos_token_id")
            ids.update(named if isinstance(named, list) else [] if named is None else [named])
        eos = self.template_tokens.get("eos_token")
        if eos and self.tokenizer and (token := self.tokenizer.token_to_id(eos)) is not None:
            ids.add(token)
        return ids

    @cached_property
    def tokenizer_json(self) -> dict[str, Any]:
        return self._json("tokenizer.json")

    @cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`, or None if the checkpoint has no `tokenizer.json`."""
        if not (path := self.folder / "tokenizer.json").is_file():
            return None
        if self.is_served and find_spec("tokenizers") is None:  # Nobody asked for a reference.
            return None
        tokenizers = require("tokenizers", "why")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise SettingError(f"{path} cannot be read: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encodings(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        """The ids that a sound server may give the text, beginning with `tokenizer.json`'s own."""
        yield from self._encodings(self.tokenizer, text, add_special_tokens)
        if self._as_transformers_builds is not None:
            yield from self._encodings(self._as_transformers_builds, text, add_special_tokens)

    def tokenizer_parts(self, key: str) -> list[Any]:
        """A part such as `normalizer`: as `tokenizer.json` has it, then as servers may load it."""
        if self._as_transformers_builds is None:
            return [self.tokenizer_json.get(key)]
        return [
            self.tokenizer_json.get(key),
            json.loads(self._as_transformers_builds.to_str())[key],
        ]

    def _encodings(self, tokenizer: Any, text: str, adds: bool) -> Iterator[list[int]]:
        yield tokenizer.encode(text, add_special_tokens=adds).ids
        bare = tokenizer.encode(text, add_special_tokens=False).ids
        bos = tokenizer.token_to_id(self.template_tokens.get("bos_token", ""))
        adds_bos = self.tokenizer_config.get("add_bos_token")
        if adds and (bare[:1] == [bos] or adds_bos is False):
            yield bare
        elif adds and adds_bos:
            yield [bos, *bare]

    @cached_property
    def _as_transformers_builds(self) -> Any:
        """For these two classes, transformers 5 keeps only the vocabulary of `tokenizer.json`."""
        from tokenizers import Tokenizer, pre_tokenizers

        kind = str(self.tokenizer_config.get("tokenizer_class")).removesuffix("Fast")
        splitter: Any
        if kind == "GPT2Tokenizer":
            prefix = bool(self.tokenizer_config.get("add_prefix_space"))
            splitter = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
        elif kind == "LlamaTokenizer" and getattr(self.tokenizer.model, "byte_fallback", False):
            splitter = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            return None
        rebuilt = Tokenizer.from_str(self.tokenizer.to_str())
        rebuilt.normalizer, rebuilt.pre_tokenizer = None, splitter
        return rebuilt

    def _json(self, name: str) -> dict[str, Any]:
        if not (path := self.folder / name).is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise SettingError(f"{path} is not a JSON object: {error}") from None


def named(name: str) -> Checkpoint:
    """`--model`. Only a name that is not on this machine is downloaded, without its weights."""
    folder = _on_this_machine(name, None, _NEEDED_FILES)
    if folder is None:
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise SettingError(f"--model {name}: there is no such folder")
        hub = require("huggingface_hub", "why")
        try:
            folder = Path(hub.snapshot_download(name, allow_patterns=_SMALL_FILES))
        except Exception as error:  # Each HTTP library under it has errors of its own.
            reason = str(error).strip().partition("\n")[0]
            raise SettingError(f"--model {name} is no folder, and the Hub says: {reason}") from None
    if not any((folder / each).is_file() for each in ("config.json", "tokenizer.json")):
        raise SettingError(f"--model {name}: {folder} has no config.json and no tokenizer.json")
    return Checkpoint(name, folder, is_served=False)


def served(name: str, revision: str | None) -> Checkpoint | None:
    """The checkpoint that a record names, if it is on this machine. Nothing is downloaded."""
    folder = _on_this_machine(name, revision, ["tokenizer_config.json"])
    if folder is None or not (folder / "config.json").is_file():
        return None
    return Checkpoint(name, folder, is_served=True)


def _on_this_machine(name: str, revision: str | None, files: Sequence[str]) -> Path | None:
    """The Hub's cache may have only some of a model's files, as after loading its tokenizer."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        hub = require("huggingface_hub", "why")
        found = [hub.try_to_load_from_cache(name, each, revision=revision) for each in files]
    except (ImportError, ValueError):  # No name on the Hub has this form.
        return None
    # A file that is known not to exist is neither a path nor None.
    return Path(found[0]).parent if isinstance(found[0], str) and None not in found else None
