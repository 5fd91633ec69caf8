"""The chat page, in headless Chromium."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.infer import models
from tests.serve.conftest import serving


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        installed = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
        program = next(filter(None, installed), playwright.chromium.executable_path)
        if not Path(program).exists():
            pytest.skip("Chromium is not installed; `playwright install chromium` or your package manager has it")
        yield playwright.chromium.launch(executable_path=program).new_page()


def test_the_page_chats_folds_its_trace_and_keeps_html_as_text(page, tmp_path):
    with serving(models.polite(tmp_path / "polite.safetensors"), "--think", key="secret") as server:
        requests, failures = [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: failures.append(error))
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page).to_have_title("polite")

        page.keyboard.type("<b>Hi</b>\n")
        expect(page.locator(".status")).to_contain_text("10 tokens")
        assert page.locator(".answer").text_content() == models.ANSWER_TEXT
        assert page.locator(".user").text_content() == "<b>Hi</b>"
        assert page.locator("main img, main b").count() == 0
        expect(page.get_by_text(models.TRACE_TEXT)).to_be_hidden()
        page.get_by_text("Thoughts").click()
        expect(page.get_by_text(models.TRACE_TEXT)).to_be_visible()

        page.get_by_label("Message").fill("word " * 300)
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("Shorten it")
        expect(page.get_by_label("Message")).to_have_value("word " * 300)

        page.get_by_label("Think first").uncheck()
        page.get_by_label("Message").fill("More")
        page.keyboard.press("Enter")
        expect(page.locator(".status").last).to_contain_text("7 tokens")
        sent = [message["content"] for message in requests[-1].post_data_json["messages"]]
        assert sent == ["<b>Hi</b>", models.ANSWER_TEXT, "More"]
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("main > *")).to_have_count(0)
        assert all(request.url.startswith(server.url) for request in requests) and not failures
