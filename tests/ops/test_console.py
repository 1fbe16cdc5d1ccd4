import os
import re
import shutil
import signal
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from seawall import ConfigError
from seawall.ops.console.server import Console
from tests.ops.support import PRODUCT, product_in, report, settle_checks

MARKUP = "<img src=x onerror=document.title='markup'>"
expect.set_options(timeout=30_000)


@pytest.fixture
def styled():
    return lambda cache: cache


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        assert program, "Install Chromium."
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def product(cache, source):
    source.rows[1] = "a secret value"
    product = product_in(cache, source)
    for id in (1, 1, 1, MARKUP, MARKUP):
        product(id)
    cache.invalidate(f"tag:{MARKUP}")
    report(cache)
    return product


@pytest.fixture
def console(process, product):
    with Console(process(local_memory=0)) as console:
        yield console


@pytest.fixture
def page(browser, console):
    """It must ask no other server for anything, and raise no error."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(console.address) or faults.append(request.url))
    yield page
    page.close()
    assert not faults


def test_it_shows_the_fleet_with_names_as_text_and_no_values(page, console, cache, product, source):
    page.goto(console.url)
    expect(page.locator("#functions")).to_contain_text(PRODUCT)
    expect(page.locator("#processes")).to_contain_text(f" {os.getpid()} on ")
    expect(page.locator("#invalidations")).to_contain_text(f"tag:{MARKUP}")
    assert console.token not in page.url
    for _ in range(50):
        product(MARKUP)
    page.locator("#hot").get_by_text(f"product:{MARKUP}").click()
    expect(page.locator("#explanation")).to_contain_text(re.compile(r"onerror.*held inlocal", re.DOTALL))
    expect(page.locator("#plots svg.local_hits polyline")).to_have_attribute("points", re.compile(r",\d\d?\.\d\d"))
    cache.set_mode("shadow")
    source.rows[1] = "another secret"
    product(1)
    settle_checks(cache)
    expect(page.locator("#alerts")).to_contain_text("Mismatchesproduct:{id}: 1 of 1 checks")
    expect(page.locator("#events")).to_contain_text("'product:1' differs from its source")
    page.get_by_label("Name", exact=True).fill("product:1")
    page.get_by_role("button", name="Explain").click()
    expect(page.locator("#explanation")).to_contain_text("(mode shadow)")
    assert page.locator("img").count() == 0 and "secret" not in page.content() + str(console.state.view)


def test_its_switches_work(page, console, cache, product, source):
    def press(button):
        page.get_by_role("button", name=button, exact=True).click()
        expect(page.locator("#outcome")).to_have_text("Confirmed by every process.")

    page.goto(console.url)
    page.locator("#scope").select_option(PRODUCT)
    page.locator("#set_mode select").select_option("off")
    press("Set mode")
    source.rows[1] = "v2"
    assert product(1) == "v2"
    page.locator("#canary [name=ttl]").fill("soon")
    page.get_by_role("button", name="Start canary").click()
    expect(page.locator("#outcome")).to_contain_text("ttl='soon' is not a duration")
    page.locator("#canary [name=ttl]").fill("30m")
    press("Start canary")
    press("Promote")
    press("Rehearse")
    assert len(cache.fleet().switches.rehearsals) == 1
    press("End rehearsals")
    assert cache.fleet().settings() == ["product:{id}: off, ttl 30 min"]


def test_it_asks_for_the_token_and_has_two_themes(page, console):
    def lightness():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    page.goto(console.address)
    page.get_by_label("Token").fill(console.token)
    assert PRODUCT not in page.content()
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#functions")).to_contain_text(PRODUCT)
    assert lightness() > 200
    page.emulate_media(color_scheme="dark")
    assert lightness() < 50
    page.get_by_role("button", name="Light / dark").click()
    assert lightness() > 200


def test_only_its_own_page_with_the_token_is_answered(console, cache):
    token = {"Authorization": f"Bearer {console.token}"}
    with httpx.Client(base_url=console.address, trust_env=False) as client:
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer wrong"}, 401),
            ({**token, "Origin": "http://other.example"}, 403),
            ({**token, "Sec-Fetch-Site": "same-site"}, 403),
            ({**token, "Host": "other.example"}, 403),
        ]:
            assert client.get("api/state", headers=headers).status_code == status
            assert client.post("api/set_mode", json={"mode": "off"}, headers=headers).status_code == status
        for path, body, status in [
            ("set_mode", "{", 400),
            ("set_mode", "[]", 400),
            ("explain", '{"name": 1}', 400),
            ("close", "{}", 404),
        ]:
            assert client.post(f"api/{path}", content=body, headers=token).status_code == status
        assert client.get("api/state").headers["WWW-Authenticate"].startswith("Bearer")
        assert client.get("server.py", headers=token).status_code == 404
    assert cache.fleet().settings() == []
    with pytest.raises(ConfigError, match="at least 16"):
        Console(cache, token="short")


def test_its_link_works_where_the_host_is_another_name_of_loopback(cache):
    with Console(cache, "127.1") as console:
        token = {"Authorization": f"Bearer {console.token}"}
        assert httpx.get(f"{console.address}api/state", headers=token, trust_env=False).status_code == 200


def test_an_outage_is_an_alert(own_rig, connect):
    with Console(connect(own_rig)) as console:
        own_rig.server.kill()
        console.state.sample()
        assert [alert["name"] for alert in console.state.view["alerts"]] == ["Outage"]


def test_the_command_listens_on_loopback(rig, namespace):
    command = [sys.executable, "-m", "seawall", "console", "--url", rig.url, "--namespace", namespace, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, token = process.stdout.readline().split()[-1].split("#")
            assert address.startswith("http://127.0.0.1:")
            reply = httpx.get(f"{address}api/state", headers={"Authorization": f"Bearer {token}"}, trust_env=False)
            assert reply.json()["namespace"] == namespace
        finally:
            process.send_signal(signal.SIGTERM)
