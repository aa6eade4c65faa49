"""The dashboard in Chromium."""

import contextlib
import json
import os
import re
import shutil
import signal
from pathlib import Path

import openai
import pytest
from playwright.sync_api import expect, sync_playwright
from support import ROOT, restarts, serve

from pdserve.cli.watch import MonitorClient
from pdserve.store import Store

pytestmark = pytest.mark.slow

MARKUP = '<img src="x" onerror="document.title=1"><b>#?%2F&amp;'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need Chromium on PATH: run launch/test-tools.sh"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    """Its router wants a key, which the page never has."""
    router = {"port": 0, "implementation": "smg", "api_key": "$MY_KEY"}
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MY_KEY", "inference-key-123")
            folder = tmp_path_factory.mktemp("page")
            deployment = stack.enter_context(serve(folder, name=MARKUP, router=router))
        yield deployment
        deployment.admin.stop(force=True)  # smg would take seconds to drain


@pytest.fixture
def page(browser):
    """No test may see a script fail, the policy step in, or a request leave the origin."""
    faults, origins = [], set()
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        page.on("console", lambda said: faults.extend(re.findall(_FAULT, said.text)))
        yield page
    assert (faults, len(origins)) == ([], 1)


_FAULT = r".*(?:Content Security|Trusted|ReferenceError|TypeError: (?!Failed to fetch)).*"


def enter(page, name):
    link = MonitorClient(name).link()[0]
    page.goto(link)
    expect(page.locator("h1")).to_have_text("Healthy")
    return link


def test_it_shows_the_deployment_and_markup_stays_text(page, up):
    with Store(up.name).log("prefill-0").open("a") as log:
        print(f"<script>document.title=2</script>{MARKUP}", file=log)
    enter(page, up.name)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#timing")).to_contain_text("64 tokens")
    expect(page.locator("#answer")).to_contain_text("sim")
    expect(page.locator(".model h2")).to_have_text(MARKUP)
    expect(page.locator("#log")).to_contain_text(f"</script>{MARKUP}")
    expect(page.locator(".verdict")).to_have_text("No bottleneck")
    expect(page.locator(".figure").first).to_have_text(re.compile(r"\d m?s"))
    expect(page.locator(".matrix td")).to_have_text("✓ simulated")
    expect(page.locator("#gpus li").nth(1)).to_contain_text("decode-0")
    expect(page.locator("#events")).to_contain_text("deployment ready")
    assert page.locator("main :is(img, b, script)").count() == 0

    backgrounds = set()
    page.set_viewport_size({"width": 340, "height": 700})
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("() => getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert page.evaluate("() => document.documentElement.scrollWidth") == 340


def test_a_link_signs_in_once_and_leaves_no_trace(page, up):
    link = enter(page, up.name)
    assert page.url == f"{up.status().admin_url}/"
    page.reload()
    expect(page.locator("h1")).to_have_text("Healthy")
    other = page.context.new_page()
    other.goto(link)
    expect(other.locator("#health")).to_contain_text("has been used")
    expect(other.locator("#board")).to_be_hidden()
    enter(other, up.name)


def test_a_tab_that_is_signed_in_again_keeps_up(page, up):
    page.goto(up.status().admin_url)
    expect(page.locator("h1")).to_have_text("Signed out")
    enter(page, up.name)  # only the fragment changes, so the page is not loaded again
    page.route("**/admin/status", lambda route: route.abort())
    expect(page.locator("h1")).to_have_text("The supervisor does not answer")


def test_what_stops_updating_says_so(page, up):
    enter(page, up.name)
    parts = {"admin/traffic": "#models", "admin/events": "#events", "v1/batches": "#batches"}
    for path in parts:
        page.route(f"**/{path}*", lambda route: route.fulfill(status=500, json={"detail": "oh"}))
    for part in parts.values():
        expect(page.locator(part)).to_have_attribute("data-behind", "Not up to date: oh")
    page.unroute_all()
    expect(page.locator("[data-behind]")).to_have_count(0)

    page.evaluate("""() => {
        Object.defineProperty(document, "hidden", {value: true, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }""")
    expect(page).to_have_title("pdserve")
    page.evaluate("() => delete document.hidden")
    expect(page).to_have_title("Healthy · pdserve")


def test_a_status_that_cannot_be_drawn_is_not_healthy(browser, up):
    with browser.new_page() as page:
        enter(page, up.name)
        page.route("**/admin/status", lambda route: route.fulfill(json={"format": 99}))
        expect(page.locator("h1")).to_have_text("This page cannot show the status")
        page.unroute_all()
        expect(page.locator("h1")).to_have_text("Healthy")


def test_restart_and_scale_by_keyboard(page, up):
    enter(page, up.name)
    restart = page.get_by_role("button", name="Restart decode-0")
    restart.focus()
    expect(page.locator(".verdict")).to_have_text("No bottleneck")  # it has been redrawn
    expect(restart).to_be_focused()
    for key in ("Enter", "Enter"):  # the safe answer has the focus
        page.keyboard.press(key)
    expect(page.locator("#confirm")).to_be_hidden()
    expect(page.locator("#notice")).to_be_hidden()
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#notice")).to_contain_text("decode-0 is back")
    assert restarts(up) == {"decode-0": 1}

    page.get_by_role("button", name="Scale").press("Enter")
    page.get_by_label("Decode", exact=True).fill("99")
    expect(page.locator("#steps .bad")).to_contain_text("GPU")
    page.keyboard.press("Control+a")
    page.keyboard.type("2")
    expect(page.locator("#steps li")).to_have_text([f"start and prove a decode worker of {MARKUP}"])
    page.keyboard.press("Enter")
    expect(page.locator(".matrix td.good")).to_have_count(2)


def test_a_batch_job_is_listed_and_can_be_cancelled(page, up):
    status = up.status()
    body = {"model": MARKUP, "prompt": "go", "max_tokens": 100_000}
    row = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body}
    with openai.OpenAI(
        base_url=f"{status.admin_url}/v1",
        api_key=Path(status.admin_token_file).read_text(),
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        file = client.files.create(file=("in.jsonl", json.dumps(row).encode()), purpose="batch")
        client.batches.create(input_file_id=file.id, endpoint=row["url"], completion_window="24h")
    enter(page, up.name)
    page.locator("#batches").get_by_role("button").click()
    page.get_by_role("button", name="Cancel the job").click()
    expect(page.locator("#batches .state")).to_have_text(re.compile("cancell"))


def test_cards_and_eight_by_eight_pairs_with_one_broken(page, up):
    """No GPU is at hand, and sixteen workers start slowly, so the page is told of them."""
    status = up.status().model_dump(mode="json")
    like, pair = status["workers"][0], status["pairs"][0]
    status["workers"] = [
        like | {"id": f"{role}-{n}", "role": role, "gpu_ids": [n // 2 + 4 * (role == "decode")]}
        for role in ("prefill", "decode")
        for n in range(8)
    ]
    status["pairs"] = [
        pair | {"prefill": f"prefill-{n // 8}", "decode": f"decode-{n % 8}"} for n in range(64)
    ]
    status["pairs"][11] |= {"ok": False, "error": MARKUP}
    cards = json.loads((ROOT / "tests/hosts/nvswitch.json").read_text())["gpus"]
    cards[7]["lost"] = True
    page.route("**/admin/status", lambda route: route.fulfill(json=status | {"state": "degraded"}))
    page.route("**/ui/gpus", lambda route: route.fulfill(json={"gpus": cards}))
    page.goto(MonitorClient(up.name).link()[0])
    expect(page.locator("h1")).to_have_text("Degraded")
    expect(page.locator("#health li")).to_have_text([f"prefill-1 → decode-3: {MARKUP}"])
    expect(page.locator(".matrix td.good")).to_have_count(63)
    expect(page.locator(".matrix tr").nth(2).locator("td").nth(3)).to_have_text("✕")
    expect(page.locator("#gpus li").last).to_have_text(re.compile("GPU 7.*-6.*-7.*lost"))


def test_direct_only_then_no_model_then_no_supervisor(page, cli):
    supervisor, _ = cli.up(prefill=None, decode=None, direct={})
    enter(page, "sim")
    expect(page.locator(".verdict")).to_have_text("No sides to compare")
    expect(page.locator("#paths")).to_contain_text("No KV moves")
    MonitorClient("sim").scale(direct=0)
    expect(page.locator("#models")).to_contain_text("No model is loaded")
    os.kill(supervisor.pid, signal.SIGKILL)
    expect(page.locator("h1")).to_have_text("The supervisor does not answer")
    expect(page.locator("#health")).to_contain_text("as it was at")
    expect(page.get_by_role("button", name="Restart router")).to_be_disabled()
