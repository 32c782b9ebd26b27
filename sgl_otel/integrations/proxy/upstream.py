"""The one server that the proxy talks to."""

from dataclasses import dataclass

from yarl import URL

from sgl_otel._core.errors import SettingError


@dataclass(frozen=True)
class Upstream:
    origin: URL
    prefix: str
    """The path of the URL that was given, with no slash at its end."""

    @classmethod
    def parse(cls, text: str) -> "Upstream":
        """The text is not quoted in an error, since it may hold a key."""
        try:
            url = URL(text.strip())
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host or " " in url.host:
            raise SettingError("--to must be a server's URL, such as http://127.0.0.1:8080")
        if url.user or url.password or url.query_string or url.fragment:
            raise SettingError(
                "--to takes no user, password or query: the program's own are passed on"
            )
        return cls(url.origin(), url.raw_path.rstrip("/"))

    def url_for(self, path: str, query: str) -> URL:
        """Both are as they were sent. A prefix such as `/v1` that the path has is not doubled."""
        if not f"{path}/".startswith(f"{self.prefix}/"):
            path = self.prefix + path
        return URL.build(
            scheme=self.origin.scheme,
            authority=self.origin.raw_authority,
            path=path,
            query_string=query,
            encoded=True,
        )

    def __str__(self) -> str:
        return f"{self.origin}{self.prefix}"
