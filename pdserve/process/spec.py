"""A process, described completely before it runs."""

import os
import re
import sys
import sysconfig
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile(
    r"(^|[_-])(token|(api|access)?key|secret|pass(word|wd|phrase)?|credentials?|auth)($|[_-])", re.I
)
_SECRET_FLAG = re.compile(r"--[\w-]*(key|secret|password)")
_URL_PASSWORD = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")
# Only the service itself may speak to systemd, and a model's own code runs in its workers.
_OUR_OWN = ("NOTIFY_SOCKET", "PDSERVE_ADMIN_TOKEN", "PDSERVE_API_KEY")
_SHORTEST_SECRET = 8  # masking "1" wherever it occurs in a log would ruin the log


def python_module(module: str, *args: str) -> tuple[str, ...]:
    """-P keeps a file in the working folder from shadowing a module."""
    return (sys.executable, "-P", "-m", module, *args)


def is_secret(name: str, value: str) -> bool:
    """Of a variable. A short value is a setting, and a path only says where a secret is."""
    return bool(_SECRET_NAME.search(name)) and len(value) >= _SHORTEST_SECRET and value[0] != "/"


def inheritable(withheld: Collection[str] = ()) -> dict[str, str]:
    """This process's environment, less what no child has any need of."""
    return {k: v for k, v in os.environ.items() if k not in _OUR_OWN and k not in withheld}


def search_path() -> str:
    """PATH as if the virtual environment were active: SGLang runs `ninja` from it."""
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    return path if scripts in path.split(os.pathsep) else os.pathsep.join((scripts, path))


def no_proxy(host: str, env: Mapping[str, str]) -> dict[str, str]:
    """Keeps calls to `host` away from an HTTP proxy (sglang#9814), with the user's exceptions."""
    given = (env.get(name, "") for name in ("no_proxy", "NO_PROXY"))
    names = [name.strip() for value in given for name in value.split(",") if name.strip()]
    hosts = "*" if "*" in names else ",".join(dict.fromkeys([*names, host, "localhost"]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


@dataclass(frozen=True)
class ProcessSpec:
    id: str
    role: str
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # on top of the inherited
    unset: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    gpu_ids: tuple[int, ...] = ()
    unresolved: tuple[str, ...] = ()  # flags whose values wait for the model's files
    withheld: tuple[str, ...] = ()  # not inherited, though `env` may set them

    def environment(self) -> dict[str, str]:
        given = inheritable(self.withheld)
        env = {**given, "PATH": search_path(), "PYTHONUNBUFFERED": "1", **self.env}
        return {name: value for name, value in env.items() if name not in self.unset}

    def secrets(self) -> list[str]:
        """Values to keep out of this process's log, inherited ones included."""
        env = self.environment()
        every = (*os.environ.items(), *env.items())
        found = [v for name, v in every if _SECRET_NAME.search(name) or name in self.withheld]
        found += [self.argv[index].rpartition("=")[2] for index in self._secret_arguments()]
        found += _URL_PASSWORD.findall(" ".join([*env.values(), *self.argv]))
        kept = {value for value in found if len(value) >= _SHORTEST_SECRET and value[0] != "/"}
        return sorted(kept, key=len, reverse=True)

    def masked(self) -> dict[str, Any]:
        """For the dry run."""
        argv = list(map(_mask_url, self.argv))
        for index in self._secret_arguments():
            flag, equals, _ = argv[index].partition("=")
            argv[index] = flag + equals + MASK if _SECRET_FLAG.fullmatch(flag) else MASK
        env = {k: MASK if _SECRET_NAME.search(k) else _mask_url(v) for k, v in self.env.items()}
        return {
            "id": self.id,
            "role": self.role,
            "argv": argv,
            "env": env,
            "unset": list(self.unset),
            "ports": list(self.ports),
            "gpu_ids": list(self.gpu_ids),
            "unresolved": list(self.unresolved),
        }

    def _secret_arguments(self) -> list[int]:
        flags = [(index, *word.partition("=")) for index, word in enumerate(self.argv)]
        found = [
            i if equals else i + 1 for i, flag, equals, _ in flags if _SECRET_FLAG.fullmatch(flag)
        ]
        return [index for index in found if index < len(self.argv)]


def holders_of(variables: Collection[str], keys: Collection[str] = ()) -> tuple[str, ...]:
    """The variables that hold keys, and those that hold a copy, as OPENAI_API_KEY often does."""
    known = (*keys, *(os.environ.get(name, "") for name in variables))
    copies = {key for key in known if len(key) >= _SHORTEST_SECRET}
    return tuple(k for k, v in os.environ.items() if k in variables or v in copies)


def _mask_url(text: str) -> str:
    return _URL_PASSWORD.sub(lambda match: match[0].replace(f"{match[1]}@", f"{MASK}@"), text)
