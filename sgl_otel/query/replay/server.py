"""The server that `--url` names. Nothing is sent anywhere else."""

import json
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from sgl_otel import wire
from sgl_otel._core.endpoint import configured_auth
from sgl_otel._core.environment import env
from sgl_otel._core.errors import Error, SettingError
from sgl_otel._core.names import clients

API_KEY_VARIABLE = "SGL_OTEL_REPLAY_API_KEY"
DEFAULT_TIMEOUT = 600

_CONNECT_SECONDS = 10


class ModelServer:
    def __init__(self, url: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or parts.query or parts.fragment:
            raise SettingError("--url must be a server's root, such as http://localhost:30000")
        if not 0 < timeout < 1e6:
            raise SettingError("--timeout must be a number of seconds above 0")
        self.host = parts.netloc.rpartition("@")[2]
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self._timeout = timeout

    def ask(self, request: wire.Request) -> wire.Reply:
        """A refusal is a reply with an `error`."""
        response = self.send(request.path, request.body, request.protocol.route)
        decoder = wire.Decoder(request)
        decoder.feed(response.content)
        decoder.finish()
        reply, status = decoder.reply, response.status_code
        if status < 300 and (reply.error or not (reply.is_malformed or reply.is_empty)):
            return reply
        said = reply.error.message if reply.error else " ".join(response.text[:200].split())
        return wire.Reply(error=wire.Failure(f"HTTP {status}: {said}", str(status)))

    def send(self, path: str, body: Any = None, route: str = "") -> requests.Response:
        """A GET if there is no body."""
        # Users also paste the whole URL, or the base URL of their client.
        root = self._url.removesuffix(route or path).removesuffix("/v1").removesuffix("/v1beta")
        headers = _headers(route)
        try:
            return requests.request(
                "GET" if body is None else "POST",
                root + path,
                data=None if body is None else json.dumps(body).encode(),
                headers=headers,
                auth=configured_auth(root, headers),
                timeout=(_CONNECT_SECONDS, self._timeout),
                allow_redirects=False,  # They would take the prompt to a host not named.
            )
        except requests.ReadTimeout:
            raise Error(f"{self.host} gave no answer in {self._timeout:g} s") from None
        except requests.RequestException as error:
            raise Error(
                f"the request to {self.host} failed ({type(error).__name__}): check --url, and "
                "that the server is up"
            ) from None


def standard_request(request: wire.Request, model: str | None = None) -> wire.Request:
    """On its protocol's own route. A path from a trace could lead anywhere on the server."""
    route, body, model = request.protocol.route, dict(request.body), model or request.model
    if "{model}" not in route:
        body |= {"model": model} if model else {}
        if "anthropic_version" in body:  # Claude on Bedrock or Vertex AI, for Anthropic's own API.
            del body["anthropic_version"]
    return wire.Request(request.protocol, body, route.format(model=quote(model or "", safe="")))


def _headers(route: str) -> dict[str, str]:
    headers, key = {"Content-Type": "application/json"}, env(API_KEY_VARIABLE)
    if route == wire.PROTOCOLS[clients.ANTHROPIC_MESSAGES].route:
        headers |= {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})
    elif route.startswith("/v1beta/"):
        return headers | ({"x-goog-api-key": key} if key else {})
    return headers | ({"Authorization": f"Bearer {key}"} if key else {})
