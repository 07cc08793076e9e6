"""A contest as it is deployed: behind Caddy's TLS, in two browsers, and on a cluster of two devices."""

import contextlib
import os
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
from playwright.sync_api import expect
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

from serving import (
    CONTEST,
    OVERFITTED,
    RIGHT,
    Visitor,
    command,
    command_json,
    invite,
    send,
    server_process,
    server_thread,
    sign_in,
    write_contest,
)
from support import PLAIN, cli, wait_until, write
from test_sweep import cluster

CADDY = shutil.which("caddy")
FIREFOX, GECKODRIVER = shutil.which("firefox"), shutil.which("geckodriver")
# Besides the site's block from the docs, this keeps Caddy on loopback and out of the machine's trust store.
CADDYFILE = """{{
    admin off
    skip_install_trust
    auto_https disable_redirects
    default_bind 127.0.0.1
}}
127.0.0.1:{port} {{
    tls internal
    reverse_proxy {server}
}}
"""


@contextlib.contextmanager
def behind_caddy(url):
    """Yields the proxy's address, and the file of the authority that signed its certificate."""
    if CADDY is None:
        pytest.skip("there is no Caddy")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    write("Caddyfile", CADDYFILE.format(port=port, server=url))
    home = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(Path.cwd()))
    authority, address = Path("caddy/pki/authorities/local/root.crt"), f"https://127.0.0.1:{port}"

    def answers():
        with contextlib.suppress(OSError, httpx.TransportError):
            return httpx.get(
                f"{address}/health", verify=ssl.create_default_context(cafile=authority)
            ).is_success

    with subprocess.Popen([CADDY, "run"], env=os.environ | home, stderr=subprocess.DEVNULL) as caddy:
        try:
            wait_until(answers)
            yield address, authority
        finally:
            caddy.kill()


@pytest.fixture
def firefox():
    """Selenium drives a released Firefox, where Playwright needs a build of its own."""
    if not (FIREFOX and GECKODRIVER):
        pytest.skip("there is no Firefox with geckodriver")
    options = webdriver.FirefoxOptions()
    options.binary_location, options.accept_insecure_certs = FIREFOX, True
    options.add_argument("--headless")
    # Without names to look up, it reaches none of its maker's services.
    options.set_preference("network.dns.disabled", True)
    with webdriver.Firefox(options, webdriver.FirefoxService(GECKODRIVER)) as driver:
        driver.implicitly_wait(25)
        yield driver


def test_an_entrant_with_firefox_behind_a_tls_proxy(firefox, cpu):
    def click(words):
        firefox.find_element(By.XPATH, f"//main//*[self::a or self::button][. = '{words}']").click()

    def wait_for(selector, words):
        waiting = WebDriverWait(firefox, 60, 0.1, [WebDriverException])
        waiting.until(lambda _: words in firefox.find_element(By.CSS_SELECTOR, selector).text)

    (ada,) = invite("ada")
    with server_thread(cpu) as plain, behind_caddy(plain) as (url, _):
        firefox.get(f"{url}/tasks/blend"), click("Upload an entry")
        firefox.find_element(By.NAME, "token").send_keys(ada), click("Sign in")
        firefox.find_element(By.NAME, "file").send_keys(str(PLAIN)), click("Send")
        wait_for("#placing", "ada holds rank 1 of 1")
        assert [(cookie["secure"], cookie["httpOnly"]) for cookie in firefox.get_cookies()] == [(True, True)]
        click("Choose for the final"), wait_for(".notice.cold", "has chosen")
        firefox.find_element(By.CSS_SELECTOR, ".account button").click(), wait_for(".standings", "ada")
        command("ban", "ada", "--reason", "copied")
        wait_for("#results", "No run has been ranked yet")


def test_an_entrant_with_a_laptop_and_a_phone_behind_a_tls_proxy(chromium, cpu, monkeypatch):
    (ada,) = invite("ada")
    with server_thread(cpu) as plain, behind_caddy(plain) as (url, authority):
        laptop, phone = (
            chromium.new_page(ignore_https_errors=True, viewport={"width": width, "height": 800})
            for width in (1280, 360)
        )
        laptop.goto(f"{url}/tasks/blend")
        expect(laptop.locator("main")).to_contain_text(f"--server {url}")
        laptop.get_by_role("link", name="Upload an entry").click()
        sign_in(laptop, None, ada), sign_in(phone, url, ada)
        expect(phone.locator("#list")).to_contain_text("None yet")
        assert [(cookie["secure"], cookie["httpOnly"]) for cookie in phone.context.cookies()] == [
            (True, True)
        ]

        send(laptop, RIGHT)
        expect(laptop.locator("#placing")).to_contain_text("ada holds rank 1 of 1")
        laptop.get_by_role("button", name="Choose for the final").click()
        expect(laptop.locator(".notice.cold")).to_contain_text("has chosen")
        laptop.get_by_role("button", name="Sign out").click()
        expect(laptop.get_by_role("link", name="Sign in")).to_be_visible()
        expect(phone.locator("#list")).to_contain_text("chosen, for the final")
        assert phone.evaluate("document.documentElement.scrollWidth") <= 360
        laptop.close(), phone.close()

        assert "CERTIFICATE_VERIFY_FAILED" in command("standings", "--server", url, expect=2).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(authority)), monkeypatch.setenv("KERNELCUP_TOKEN", ada)
        assert len(command_json("history", "--server", url)["runs"]) == 1


def test_two_devices_of_a_cluster_judge_a_contest_and_its_final():
    tokens = invite("ada", "bo")
    with (
        cluster(workers=2) as (address, _),
        server_process(write_contest(), "--scheduler", address) as (process, url),
        Visitor(url, tokens[0]) as ada,
        Visitor(url, tokens[1]) as bo,
    ):
        ada.order(RIGHT), bo.order(OVERFITTED)
        assert [ada.verdict(1)["verdict"], bo.verdict(2)["verdict"]] == ["accepted"] * 2
        assert not psutil.Process(process.pid).children()
        assert (
            "Published."
            in cli("finals", CONTEST, "--publish", "--scheduler", address, "--device", "cpu").stdout
        )
        final = ada.read("/api/standings")
    assert (final["phase"], final["notices"]) == ("final", [])
    assert [(row["team"], row["points"]) for row in final["rows"]] == [("ada", 1), ("bo", 0)]
