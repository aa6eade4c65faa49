"""Whether a model can chat."""

from collections.abc import Sequence
from pathlib import Path

from pdserve.topology import reserved


def has_chat_template(folder: str, args: Sequence[str]) -> bool:
    """Asking a worker that has none would leave a traceback in its log."""
    if reserved.value_of(args, "--chat-template") or any(Path(folder).glob("chat_template.*")):
        return True
    try:
        return b'"chat_template"' in Path(folder, "tokenizer_config.json").read_bytes()
    except OSError:
        return False
