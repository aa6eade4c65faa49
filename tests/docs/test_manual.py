"""The manual's commands, files and links."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
from support import PDSERVE, ROOT

import pdserve
from pdserve.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("pdserve "):
            yield shlex.split(re.split(r" [|>&]", line)[0], comments=True)[1:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses(page):
    for words in commands(page):
        command = typer.main.get_command(app)
        while words and words[0] in getattr(command, "commands", {}):
            command, words = command.commands[words[0]], words[1:]
        context = command.context_class(command)
        _, rest, _ = command.make_parser(context).parse_args(words)
        assert rest == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_topology_loads_and_every_link_leads_somewhere(page, tmp_path):
    for block in blocks(page, "yaml"):
        if re.search(r"^models?:", block, re.M):
            (tmp_path / "t.yaml").write_text(block)
            assert pdserve.load_topology(tmp_path / "t.yaml").workers
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.fixture
def shell(cli, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(PDSERVE).parent), prepend=":")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(script):
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=cli.folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_the_readmes_tour_runs(cli, shell):
    """On the simulated engine, and on a free port."""
    quickstart = (ROOT / "topologies/quickstart.yaml").read_text()
    (cli.folder / "quickstart.yaml").write_text(f"{quickstart}\nrouter: {{port: 0}}")
    url = cli.json("up", cli.folder / "quickstart.yaml", "-d", "--engine", "simulated")[
        "router_url"
    ]
    tour = blocks(ROOT / "README.md", "sh")[1].removeprefix(". .venv/bin/activate")
    printed = shell(tour.replace("http://127.0.0.1:8000", url))
    assert '"chat.completion"' in printed
    assert printed.endswith("quickstart has stopped\n")
    assert '"status_code":200' in (cli.folder / "results.jsonl").read_text().replace(" ", "")


@pytest.mark.slow
def test_the_pages_on_changes_and_the_admin_api_run(cli, shell):
    path = cli.topology("topology.yaml", prefill={"count": 2}, decode={"count": 2})
    url = cli.json("up", path, "--detach")["admin_url"]
    request = blocks(ROOT / "docs/admin.md", "sh")[0].replace("http://127.0.0.1:29001", url)
    printed = shell(blocks(ROOT / "docs/changing.md", "sh")[0] + request)
    assert printed.count("done\n") == 5
    assert '"model_name":"distilbert/distilgpt2","status":"loading"' in printed
