import functools

from pdserve.cli.options import DryRun, Env, File, Json, Name, NoWait


def run(
    file: File,
    name: Name = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    env: Env = None,
    as_json: Json = False,
) -> None:
    """Change a deployment into what a file says, while it serves.

    Only what differs is touched. If a new worker fails its proof, all is rolled back.
    """
    from pdserve.cli import changing, loading
    from pdserve.service import remote
    from pdserve.store import Store

    admin = remote.client(Store.find(name))
    topology = loading.read_for(file, admin.status(), env or [])
    ask = functools.partial(admin.apply, topology)
    changing.carry_out(admin, ask, dry_run=dry_run, wait=not no_wait, as_json=as_json)
