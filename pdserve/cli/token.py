from pdserve.cli.options import Json, Name, print_json
from pdserve.errors import PdserveError


def run(name: Name = None, as_json: Json = False) -> None:
    """Print the bearer token of a deployment's admin port."""
    from pdserve.service import remote
    from pdserve.store import Store

    store = Store.find(name)
    url = remote.client(store).status().admin_url
    try:
        token = store.token_file.read_text()
    except OSError as error:
        raise PdserveError(
            f"cannot read {store.token_file}: {error.strerror}\n"
            "  Set PDSERVE_ADMIN_TOKEN before `pdserve up` to choose it yourself."
        ) from None
    if as_json:
        print_json({"admin_url": url, "token": token})
    else:
        print(token)
