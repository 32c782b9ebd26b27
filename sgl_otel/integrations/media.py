"""Images, audio and files in a prompt, as their type, size and hash in place of base64."""

import binascii
import hashlib
import re
from typing import Any

_SIGNATURES = (
    (0, b"\x89PNG", "image/png"),
    (0, b"\xff\xd8\xff", "image/jpeg"),
    (0, b"GIF8", "image/gif"),
    (8, b"WEBP", "image/webp"),
    (8, b"WAVE", "audio/wav"),
    (0, b"ID3", "audio/mpeg"),
    (0, b"%PDF", "application/pdf"),
)
_INLINE = re.compile(r"data:|video:|[A-Za-z0-9+/=\s]{64,}\Z")
_URL_KEYS = frozenset({"url", "image_url", "audio_url", "video_url", "file_data", "image"})
# The key that holds bare base64, by the key or type of the object around it.
_BASE64_KEYS = {
    "input_audio": "data",
    "audio": "data",
    "base64": "data",
    "file": "file_data",
    "input_file": "file_data",
    "image_generation_call": "result",
}


def describe(encoded: str) -> str:
    """For base64 or a data URL, an empty data URL: `data:image/png;size=68;sha256=…,`."""
    declared = ""
    if encoded.startswith("data:"):
        head, _, encoded = encoded.partition(",")
        declared = head[5:].partition(";")[0][:100]
    elif encoded.startswith("video:"):  # SGLang's own form.
        declared, encoded = "video/*", encoded[6:]
    try:
        data = binascii.a2b_base64(encoded)
    except ValueError:
        data = encoded.encode(errors="replace")
    # The bytes decide, since SGLang declares every image a JPEG.
    found = (kind for at, magic, kind in _SIGNATURES if data.startswith(magic, at))
    kind = next(found, declared or "application/octet-stream")
    return f"data:{kind};size={len(data)};sha256={hashlib.sha256(data).hexdigest()},"


def describe_sources(value: Any) -> Any:
    """For SGLang's `image_data` and its like: URLs, paths and base64, in lists for a batch."""
    if isinstance(value, list | tuple):
        return [describe_sources(item) for item in value]
    if isinstance(value, dict) and "url" in value:
        return {**value, "url": describe_sources(value["url"])}
    is_inline = isinstance(value, str) and _INLINE.match(value)
    return describe(value) if is_inline else value


def without_media(messages: Any) -> list[Any]:
    """The messages with their media described. The caller's own are left as they are."""
    return [
        m if type(m) is dict and type(m.get("content")) is str else _copy(m, "") for m in messages
    ]


def _copy(value: Any, key: str) -> Any:
    if isinstance(value, list | tuple):
        return [_copy(item, key) for item in value]
    if isinstance(value, dict):
        bare = _BASE64_KEYS.get(key) or _BASE64_KEYS.get(str(value.get("type")))
        return {
            name: describe(item) if name == bare and isinstance(item, str) else _copy(item, name)
            for name, item in value.items()
        }
    is_data_url = key in _URL_KEYS and isinstance(value, str) and value.startswith("data:")
    return describe(value) if is_data_url else value
