"""What a running worker consists of, besides its main process."""

import re
from pathlib import Path

# SGLang keeps its metrics in a temporary folder, and never exits in a way that removes it.
_METRICS = re.compile(r"/tmp\w{8}/(counter|histogram|summary|gauge_[a-z]+)_\d+\.db$")


def is_vital(title: str) -> bool:
    """Whether a worker cannot serve without the inner process that `ps` shows by this title."""
    return title.startswith(("sglang::scheduler", "sglang::detokenizer", "sglang::data_parallel"))


def is_litter(shared_memory: Path) -> bool:
    """Files that belong to one life of one worker, and that SGLang leaves behind."""
    queue = shared_memory.name.startswith(("sglang_loads_", "sgl_shm_mq_"))
    return queue or bool(_METRICS.search(str(shared_memory)))


def clear(litter: Path) -> None:
    """Raises `OSError` if it has gone already. Its neighbours may have been made later."""
    if _METRICS.search(str(litter)):
        for file in litter.parent.glob("*.db"):
            file.unlink()
        litter.parent.rmdir()
    else:
        litter.unlink()
