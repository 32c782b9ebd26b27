"""Images, audio and files in a request or a reply, as their type, size and hash."""

import binascii
import hashlib
import re
from collections.abc import Mapping
from typing import Any

from sgl_otel._core.guard import ignoring

_SIGNATURES = (
    (0, b"\x89PNG", "image/png"),
    (0, b"\xff\xd8\xff", "image/jpeg"),
    (0, b"GIF8", "image/gif"),
    (8, b"WEBP", "image/webp"),
    (8, b"WAVE", "audio/wav"),
    (0, b"ID3", "audio/mpeg"),
    (0, b"%PDF", "application/pdf"),
)
_DIGEST = re.compile(r"data:[^;,]*;size=\d+;sha256=[0-9a-f]{64},")
_DATA_URL = re.compile(r"data:[\w.+-]*/?[\w.+*-]*(?:;[^;,\s]{1,100}){0,4},")
_INLINE = re.compile(r"video:|[A-Za-z0-9+/=_\r\n-]{64,}\Z")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")

_TEXT_FIELDS = ("content", "text", "prompt", "input")
"""The model reads these as text, whatever they look like."""
_SOURCE_FIELDS = frozenset(
    {"image_data", "audio_data", "video_data", "images", "image", "inputImage", "audio", "video"}
    | {"b64_json", "partial_image_b64", "bytesBase64Encoded"}
)
"""These hold URLs, paths or base64, alone or in lists."""
_BASE64_FIELDS = {
    **dict.fromkeys(("input_audio", "audio", "image", "base64"), ("data", "base64")),
    **dict.fromkeys(("inlineData", "inline_data"), ("data",)),
    **dict.fromkeys(("file", "input_file"), ("file_data", "base64")),
    "source": ("bytes",),
    "resource": ("blob",),
    "image_generation_call": ("result",),
}
"""The fields that hold bare base64, by the key or the type of the object around them."""
_SIGN = re.compile(
    rb'"(?:data:|(?:(?:file_|image_|audio_|video_)?data|images?|inputImage|audio|video|bytes|blob'
    rb'|b64_json|base64|partial_image_b64|bytesBase64Encoded|image_generation_call)")'
)


def digest(media: str | bytes, declared: str = "") -> str:
    """For bytes, base64 or a data URL, an empty data URL: `data:image/png;size=68;sha256=…,`."""
    if isinstance(media, str):
        if _DIGEST.fullmatch(media):
            return media
        if media.startswith("data:"):
            head, _, media = media.partition(",")
            declared = head[5:].partition(";")[0]
        elif media.startswith("video:"):  # SGLang's own form.
            declared, media = "video/*", media[6:]
        media = media.encode(errors="replace")
        with ignoring(binascii.Error):
            media = binascii.a2b_base64(media.translate(_URL_SAFE) + b"==")
    # The bytes decide, since SGLang declares every image a JPEG.
    found = (kind for at, magic, kind in _SIGNATURES if media.startswith(magic, at))
    kind = next(found, declared[:100] or "application/octet-stream")
    return f"data:{kind};size={len(media)};sha256={hashlib.sha256(media).hexdigest()},"


def is_encoded(text: str) -> bool:
    """Whether the text is a data URL, or base64 that starts like a known kind of media."""
    return bool(_DATA_URL.match(text)) or "octet-stream" not in digest(text[:16])


def may_hold_media(document: bytes) -> bool:
    """False if `without_media` would change nothing in this JSON, which then needs no parsing."""
    return _SIGN.search(document) is not None


def without_media(value: Any, key: str = "") -> Any:
    """A copy of a body, a message or the field `key`, with a digest for each piece of media."""
    if isinstance(value, str):
        is_media = key not in _TEXT_FIELDS and _DATA_URL.match(value)
        is_media = is_media or (key in _SOURCE_FIELDS and _INLINE.match(value))
        return digest(value) if is_media else value
    if isinstance(value, list | tuple):
        return [without_media(item, key) for item in value]
    if isinstance(value, Mapping):
        return _fields_without_media(value, key)
    return digest(bytes(value)) if isinstance(value, bytes | bytearray) else value


def _fields_without_media(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    bare = (*_BASE64_FIELDS.get(key, ()), *_BASE64_FIELDS.get(str(fields.get("type")), ()))
    declared = fields.get("media_type") or fields.get("mimeType") or fields.get("mime_type")
    return {
        name: digest(item, str(declared or ""))
        if name in bare and isinstance(item, str) and item and " " not in item[:100]
        else without_media(item, key if name == "url" and key in _SOURCE_FIELDS else name)
        for name, item in fields.items()
    }
