"""A repository on the Hugging Face hub, read in ranges under one deadline and one allowance.

`huggingface_hub` reads whole bodies, whatever their size, and takes its settings from our own
environment when it is imported. Neither will do here, so this makes the few requests itself.
"""

import json
import re
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx

from pdserve._version import __version__
from pdserve.errors import PdserveError
from pdserve.sizing import cache
from pdserve.sizing.config import Config, printable
from pdserve.sizing.errors import (
    AllowanceSpentError,
    HubUnreachableError,
    ModelGatedError,
    ModelMissingError,
)
from pdserve.sizing.repository import Repository

ALLOWANCE = 19_000_000
_LISTING_LIMIT = 4 << 20
_LISTING_PAGES = 20
_LATER = "Try again later, or name a local folder or config.json."


class Hub(Repository):
    """Call `open`, and in the end `close`."""

    def __init__(
        self, name: str, revision: str | None, env: Mapping[str, str], timeout: float
    ) -> None:
        super().__init__(name=name, sizes={})
        self._revision, self._env, self._timeout = revision, env, timeout
        self._deadline = time.monotonic() + timeout
        self._endpoint = (env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._shown = re.sub(r"//[^/]*@", "//", self._endpoint)
        self._token = cache.token(env)
        self._spent = 0
        self._counting = threading.Lock()  # shards are read side by side
        headers = {"User-Agent": f"pdserve/{__version__}", "Accept-Encoding": "identity"}
        if self._token:  # httpx drops it when a redirect leaves the origin
            headers["Authorization"] = f"Bearer {self._token}"
        try:
            self._client = httpx.Client(headers=headers, max_redirects=5)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise self._unreachable(f"the proxy or certificate settings fail: {error}") from None

    def open(self) -> None:
        api = f"{self._endpoint}/api/models/{self.name}"
        at = f"/revision/{quote(self._revision, safe='')}" if self._revision else ""
        answer, _ = self._json(f"{api}{at}?blobs=true")
        info = Config(answer if isinstance(answer, dict) else {}, self.name)
        card = info.section("cardData")
        licence = card.get("license_name") or card.get("license")
        self.licence = printable(licence[0] if isinstance(licence, list) and licence else licence)
        self.gated = bool(info.get("gated"))
        if re.fullmatch(r"[0-9a-f]{40}", str(info.get("sha"))):
            self._revision = info.get("sha")  # so that all files are of one commit
        self.root = cache.snapshot(self.name, self._revision, self._env)
        self._enter(info.get("siblings"), "rfilename")
        if not self.sizes or None in self.sizes.values():  # mirrors may leave the sizes out
            self._list(f"{api}/tree/{self._at()}?recursive=true")

    def close(self) -> None:
        self._client.close()

    def affords(self, size: int) -> bool:
        return self._spent + size <= ALLOWANCE

    def size(self, file: str) -> int | None:
        if self.sizes.get(file) is None:
            self.read(file, 0, 1)
        return self.sizes.get(file)

    def read(self, file: str, start: int, length: int) -> bytes:
        if self.path(file):
            return super().read(file, start, length)
        if (size := self.sizes.get(file)) is not None:
            length = min(length, size - start)
        if length <= 0:
            return b""
        url = f"{self._endpoint}/{self.name}/resolve/{self._at()}/{quote(file)}"
        data, reply = self._get(url, length, start, file)
        whole = reply.headers.get("Content-Length", "") if reply.status_code == 200 else ""
        total = reply.headers.get("Content-Range", whole).rpartition("/")[2]
        if size is None and re.fullmatch(r"[0-9]{1,18}", total):
            self.sizes[file] = int(total)
        return data

    def _at(self) -> str:
        return quote(self._revision or "main", safe="")

    def _enter(self, entries: object, key: str) -> None:
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and entry.get("type", "file") == "file":
                file, size = entry.get(key), entry.get("size")
                if file and file == printable(file) and not {"", ".."} & set(file.split("/")):
                    self.sizes[file] = size if isinstance(size, int) and size >= 0 else None

    def _list(self, url: str) -> None:
        for _ in range(_LISTING_PAGES):
            try:
                entries, reply = self._json(url)
            except ModelMissingError:
                return
            self._enter(entries, "path")
            url = reply.links.get("next", {}).get("url", "")
            if not url.startswith(f"{self._endpoint}/"):  # the token goes nowhere else
                return

    def _json(self, url: str) -> tuple[Any, httpx.Response]:
        data, reply = self._get(url, _LISTING_LIMIT)
        try:
            return json.loads(data), reply
        except (ValueError, RecursionError):
            raise self._unreachable("its answer is not the hub's JSON") from None

    def _get(
        self, url: str, length: int, start: int = 0, file: str | None = None
    ) -> tuple[bytes, httpx.Response]:
        if file and not self.affords(length):
            raise self._spent_error()
        headers = {"Range": f"bytes={start}-{start + length - 1}"} if file else {}
        try:
            request: httpx.Request | None = self._client.build_request("GET", url, headers=headers)
            for _ in range(self._client.max_redirects + 1):
                assert request
                request.extensions["timeout"] = httpx.Timeout(self._time_left()).as_dict()
                reply = self._client.send(request, stream=True)
                try:
                    if request := reply.next_request:
                        self._body(reply, 4096)  # read out, so that the connection is kept
                        continue
                    if reply.status_code == 416:
                        return b"", reply
                    if not reply.is_success:
                        raise self._refusal(reply, file)
                    skip = start if reply.status_code == 200 else 0  # it ignored the range
                    return self._body(reply, skip + length)[skip:], reply
                finally:
                    reply.close()
            raise self._unreachable("it redirects in a circle")
        except httpx.TimeoutException:
            raise self._too_slow() from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise self._unreachable(printable(str(error)) or type(error).__name__) from None

    def _body(self, reply: httpx.Response, length: int) -> bytes:
        data = bytearray()
        exact = reply.headers.get("Content-Length") == str(length)
        for chunk in reply.iter_bytes():
            data += chunk
            with self._counting:
                self._spent += len(chunk)
            if not self.affords(0):
                raise self._spent_error()
            self._time_left()
            if len(data) >= length and not exact:
                break
        return bytes(data[:length])

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._too_slow()
        return left

    def _too_slow(self) -> HubUnreachableError:
        return self._unreachable(f"no full answer within {self._timeout:g} s")

    def _spent_error(self) -> AllowanceSpentError:
        return AllowanceSpentError(
            f"cannot read {self.name}: its metadata is over {ALLOWANCE // 10**6} MB, "
            "the most that is read from the hub\n  Download it, and name the local copy."
        )

    def _unreachable(self, why: str, fix: str = _LATER) -> HubUnreachableError:
        return HubUnreachableError(
            f"cannot reach the hub at {self._shown} for {self.name}: {why}\n  {fix}"
        )

    def _refusal(self, reply: httpx.Response, file: str | None) -> PdserveError:
        status, code = reply.status_code, reply.headers.get("X-Error-Code")
        if code == "GatedRepo" or (status in (401, 403) and self.gated):
            token = "with the account of your token" if self._token else "and set HF_TOKEN"
            return ModelGatedError(
                f"cannot read {self.name}: it is gated\n"
                f"  Accept its licence at {self._shown}/{self.name} {token}."
            )
        if status == 429:
            said = f"t={reply.headers.get('Retry-After')} {reply.headers.get('RateLimit')}"
            wait = re.search(r"\bt=(\d{1,6})\b", said)
            fix = f"Try again {f'in {wait[1]} s' if wait else 'in a few minutes'}."
            more = "" if self._token else " With HF_TOKEN set, the limit is higher."
            return self._unreachable("it is rate-limiting requests (429)", fix + more)
        if status not in (401, 403, 404):
            return self._unreachable(f"it answers {status} {reply.reason_phrase:.40}".strip())
        if code == "RevisionNotFound":
            return ModelMissingError(
                f"cannot read {self.name}: it has no revision {self._revision!r}\n"
                "  Name one of its branches, tags or commits."
            )
        text = printable(self._body(reply, 200).decode(errors="replace")) if status == 403 else ""
        why = (
            f"the hub refuses it (403: {text})" if status == 403 else "not found here or on the hub"
        )
        return ModelMissingError(
            f"cannot read {self.where(file) if file else self.name}: {why}\n"
            "  Check the name. A private model needs HF_TOKEN."
        )
