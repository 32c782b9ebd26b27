"""Answers model calls from a recording, so that a trace runs as a test."""

from sgl_otel.integrations.playback.block import Playback, playback
from sgl_otel.integrations.playback.exchanges import PlaybackError

__all__ = ["Playback", "PlaybackError", "playback"]
