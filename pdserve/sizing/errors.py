"""Why a model's shape could not be read."""

from pdserve.errors import PdserveError, UsageError


class ModelMissingError(UsageError):
    """There is no such folder, file, repository or revision."""


class ModelGatedError(UsageError):
    """The hub shows the files only to an account that has accepted the licence."""


class UnreadableModelError(UsageError):
    """A config or header is damaged, absurd or not a model's."""


class HubUnreachableError(PdserveError):
    """The hub is down, slow or rate-limiting, and the cache cannot answer."""


class AllowanceSpentError(UnreadableModelError):
    """Reading on would pass the limit on metadata for one model."""


def damaged(where: str, why: str) -> UnreadableModelError:
    return UnreadableModelError(
        f"cannot read {where}: {why}\n  Fetch the file again, or name another model."
    )
