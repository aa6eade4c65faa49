"""The model's tokenizer, where one can be had."""

import contextlib
from pathlib import Path

from pdserve.bench.workload.words import WORDS
from pdserve.errors import UsageError

_FILE = "tokenizer.json"


class Tokenizer:
    def __init__(self, path: str) -> None:
        import tokenizers

        self.path = path
        try:
            self._inner = tokenizers.Tokenizer.from_file(path)
        except Exception as error:  # the library raises no narrower type
            raise UsageError(f"cannot read the tokenizer {path}: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()

    def count(self, text: str) -> int:
        whole = text.encode(errors="replace").decode()  # JSON lets half a surrogate pair through
        return len(self._inner.encode(whole, add_special_tokens=False))

    def words(self) -> tuple[str, ...]:
        """Those that are one token, first or after another. Empty if there are too few."""
        found = tuple(word for word in WORDS if self.count(f"{word} {word}") == 2)
        return found if len(found) >= 32 else ()


def named(source: str) -> Tokenizer:
    """A file, a folder or a hub id, which is downloaded."""
    if not (path := _on_disk(source)):
        from huggingface_hub import hf_hub_download

        try:
            path = hf_hub_download(source, _FILE)
        except Exception as error:  # of the hub, of its HTTP library, or of the disk
            raise UsageError(
                f"cannot get {_FILE} of {source}: {str(error).strip().splitlines()[0]}\n"
                "  Give --tokenizer a file, a folder or a hub id, or leave it out."
            ) from None
    return Tokenizer(path)


def guessed(source: str, revision: str | None = None) -> Tokenizer | None:
    """From this machine only: a served name may be private, so the hub is not asked about it."""
    with contextlib.suppress(UsageError):
        if path := _on_disk(source, revision):
            return Tokenizer(path)
    return None


def _on_disk(source: str, revision: str | None = None) -> str | None:
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        given = Path(source).expanduser()
        for path in (given / _FILE, given):
            if path.suffix == ".json" and path.is_file():
                return str(path)
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(source, _FILE, revision=revision), str):
            return cached
    return None
