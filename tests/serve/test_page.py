"""The chat page, in headless Chromium."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from gabctl.data import open_shards
from gabctl.formats import load_model
from gabctl.infer.saved import load_chat
from tests.infer import models
from tests.infer.models import ANSWER_TEXT, TRACE_TEXT
from tests.serve.conftest import serving

CHAT = "**/v1/chat/completions"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        installed = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
        program = next(filter(None, installed), playwright.chromium.executable_path)
        if not Path(program).exists():
            pytest.skip("Chromium is not installed; `playwright install chromium` or your package manager has it")
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """It must raise no error, and ask nothing of any other address."""
    with browser.new_context(viewport={"width": 800, "height": 500}) as context:
        page, failures = context.new_page(), []
        page.requested = []
        page.on("request", lambda request: page.requested.append(request))
        page.on("pageerror", lambda error: failures.append(error))
        yield page
        assert not failures and all(request.url.startswith(page.url) for request in page.requested)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def answered(page, text):
    count = page.locator(".exchange").count()
    send(page, text)
    expect(page.locator(".status").nth(count)).to_contain_text("context")


def chats_sent(page):
    return [request.post_data_json for request in page.requested if request.method == "POST"]


def stream_once(page, text, *, ends=True):
    """Stand in for the server in the next reply."""
    choice = {"delta": {"content": text}, "finish_reason": "stop" if ends else None}
    chunk = {"choices": [choice], "usage": {"completion_tokens": 1, "total_tokens": 2}}
    body = f"data: {json.dumps(chunk)}\n\n" + "data: [DONE]\n\n" * ends
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"), times=1)


def test_the_page_chats_folds_its_trace_and_keeps_html_as_text(page, polite):
    page.goto(polite.url)
    page.get_by_label("Think first").check()
    answered(page, "<b>Hi</b>")
    assert page.locator(".answer").text_content() == ANSWER_TEXT
    assert page.locator(".user").text_content() == "<b>Hi</b>"
    assert page.locator("main img, main b").count() == 0
    expect(page.get_by_text(TRACE_TEXT)).to_be_hidden()
    page.get_by_text("Thoughts").click()
    expect(page.get_by_text(TRACE_TEXT)).to_be_visible()

    send(page, "word " * 300)
    expect(page.get_by_role("alert")).to_contain_text("Shorten it")
    expect(box(page)).to_have_value("word " * 300)

    page.get_by_label("Think first").uncheck()
    answered(page, "More")
    expect(page.locator(".status").last).to_contain_text("7 tokens")
    assert [message["content"] for message in chats_sent(page)[-1]["messages"]] == ["<b>Hi</b>", ANSWER_TEXT, "More"]
    button(page, "New chat").click()
    expect(page.locator(".exchange")).to_have_count(0)
    button(page, "Bring back the last chat").click()
    expect(page.locator(".user")).to_have_text(["<b>Hi</b>", "More"])


def test_a_chat_and_a_draft_outlast_a_reload_and_their_tab(page, polite):
    page.goto(polite.url)
    answered(page, "Hi")
    box(page).fill("A draft")
    page.reload()
    other = page.context.new_page()
    other.goto(polite.url)
    for tab in page, other:
        expect(tab.locator(".user, .answer")).to_have_text(["Hi", ANSWER_TEXT])
        expect(box(tab)).to_have_value("A draft")
    button(other, "New chat").click()
    page.reload()
    expect(page.locator(".user")).to_have_text("Hi")


def test_a_server_that_stops_loses_no_text_and_its_successor_is_named(page, tmp_path):
    with serving(models.endless(tmp_path / "first.safetensors", 200_000)) as server:
        page.goto(server.url)
        send(page, "Go on")
        expect(page.locator(".answer")).to_contain_text("on and")
        box(page).fill("A draft")
    expect(page.get_by_role("alert")).to_contain_text("The connection closed")
    expect(page.locator(".user, .status")).to_have_text(["Go on", "cut off"])
    expect(box(page)).to_have_value("A draft")

    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached. Check that gabctl serve is running")
    expect(page.locator(".answer")).to_contain_text("on and")

    with serving(models.polite(tmp_path / "second.safetensors"), "--port", server.url.rpartition(":")[2]):
        expect(page).to_have_title("first")
        button(page, "Retry").click()
        expect(page.locator(".answer")).to_have_text(ANSWER_TEXT)
        expect(page.get_by_role("heading")).to_have_text("second")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(box(page)).to_have_value("A draft")


def test_a_proxys_error_is_explained_and_keeps_both_question_and_draft(page, polite):
    page.goto(polite.url)
    page.route(CHAT, lambda route: box(page).fill("A draft") or route.fulfill(status=502, body="<h1>Oops</h1>"))
    send(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("answered 502 Bad Gateway. Check that gabctl serve is running")
    expect(page.locator(".user, .status")).to_have_text(["Hi", "not answered"])
    expect(box(page)).to_have_value("A draft")


def test_a_stream_that_closes_early_is_marked_as_cut_off(page, polite):
    page.goto(polite.url)
    stream_once(page, "Half a", ends=False)
    send(page, "Hi")
    expect(page.locator(".answer, .status")).to_have_text(["Half a", "cut off"])


def test_send_unlocks_as_unlock_does(page, tmp_path):
    with serving(models.polite(tmp_path / "polite.safetensors"), "--think", key="secret") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("sécret 🙂")
        button(page, "Unlock").click()
        expect(page.get_by_role("alert")).to_contain_text("not this server's API key")
        for unlock in lambda: answered(page, "Hi"), button(page, "Unlock").click:
            page.reload()
            page.get_by_label("API key").fill("secret")
            unlock()
            expect(page).to_have_title("polite")
            expect(page.get_by_label("Think first")).to_be_visible()
            expect(page.get_by_label("Think first")).to_be_checked()
            expect(page.get_by_label("API key")).to_be_hidden()
            expect(page.locator(".status")).to_have_text(re.compile(r"10 tokens · context \d+/256"))


def test_a_double_click_sends_once_and_a_trace_that_is_stopped_stays_a_trace(page, tmp_path):
    with serving(models.endless(tmp_path / "m.safetensors", 200_000), "--think") as server:
        page.goto(server.url)
        box(page).fill("Hi")
        button(page, "Send").dblclick()
        expect(page.locator(".trace")).to_contain_text("hmm, " * 20)
        assert len(chats_sent(page)) == 1
        button(page, "Stop").click()
        server.wait_for_replies(0)
        expect(page.locator(".answer, .status")).to_have_text(["", "stopped"])
        expect(page.locator(".trace")).to_be_visible()

        page.get_by_label("Think first").uncheck()
        send(page, "Again")
        expect(page.locator(".answer").last).to_contain_text("on and")
        assert "hmm" not in json.dumps(chats_sent(page)[-1])
        page.reload()
        expect(page.locator(".status")).to_have_text(["stopped", "cut off"])
        expect(page.locator(".answer").last).to_contain_text("on and")


def test_the_newest_line_shows_on_a_full_screen_unless_the_reader_has_scrolled_up(page, polite):
    page.goto(polite.url)
    stream_once(page, "line\n" * 60)
    answered(page, "Hi")
    expect(page.locator(".status")).to_be_in_viewport(ratio=1)
    box(page).fill("A draft\n" * 5)
    expect(page.locator(".status")).to_be_in_viewport(ratio=1)
    page.mouse.move(400, 200)
    page.mouse.wheel(0, -5000)
    expect(page.locator(".user")).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 400, "height": 450})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    expect(page.locator(".user")).to_be_in_viewport(ratio=1)


def test_the_header_takes_two_rows_on_a_phone(page, polite):
    page.set_viewport_size({"width": 320, "height": 480})
    page.goto(polite.url)
    expect(page.get_by_label("Think first")).to_be_in_viewport(ratio=1)
    (top,) = {button(page, name).bounding_box()["y"] for name in ("Settings", "Save", "New chat")}
    assert page.get_by_label("Think first").bounding_box()["y"] < top


MARKDOWN = {
    "**a** *b* ~~c~~ `<d>` ***e***": "<p><strong>a</strong> <em>b</em> <del>c</del> <code>&lt;d&gt;</code> "
    "<strong><em>e</em></strong></p>",
    r"2 * 3 * 4, 2*3*4, snake_case_name, \*a\*": "<p>2 * 3 * 4, 2*3*4, snake_case_name, *a*</p>",
    "**a *b* c** and *d **e** f*": "<p><strong>a <em>b</em> c</strong> and <em>d <strong>e</strong> f</em></p>",
    "# A\n> b\n\n---": "<h2>A</h2><blockquote><p>b</p></blockquote><hr>",
    "3. a\n   - b\n\n4. c\n- d": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>"
    "<ul><li><p>d</p></li></ul>",
    "a | b\n--|-:\n1 | 2": "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2</td></tr></table>",
    "```py\n# *a*\n\n  <b>\n```\nc": "<div><div><span>py</span><button>Copy</button></div>"
    "<pre><code># *a*\n\n  &lt;b&gt;</code></pre></div><p>c</p>",
    "```\nopen": "<div><div><span></span><button>Copy</button></div><pre><code>open</code></pre></div>",
    "[a](https://a.example) ![b](http://b.example/b.png)": '<p><a href="https://a.example">a</a> '
    '<a href="http://b.example/b.png">b</a></p>',
    "[a](javascript:alert(1)) <script>": "<p>[a](javascript:alert(1)) &lt;script&gt;</p>",
}


def test_markdown_and_code_are_rendered_and_nothing_in_them_acts(page, polite):
    page.goto(polite.url)
    for text, expected in MARKDOWN.items():
        stream_once(page, text)
        answered(page, "Hi")
        html = page.locator(".answer").last.inner_html()
        assert re.sub(r' (class|type|style|start|title|target|rel)="[^"]*"', "", html) == expected
    stream_once(page, "> " * 20_000 + "\n\n" + "*a [b _c " * 10_000 + "end")
    answered(page, "Hi")
    expect(page.locator(".answer").last).to_contain_text("_c end")


def test_settings_reach_the_model_and_a_saved_chat_is_training_data(page, polite, gabctl, tmp_path):
    page.goto(polite.url)
    expect(button(page, "Save")).to_be_disabled()
    button(page, "Settings").click()
    expect(page.get_by_label("Top-k")).to_have_attribute("placeholder", "50")
    for label, text in ("System message", "Be brief."), ("Temperature", "0"), ("Max tokens", "2"):
        page.get_by_label(label).fill(text)
    page.reload()
    answered(page, "Hi")
    assert chats_sent(page)[-1]["temperature"] == 0
    expect(page.locator(".status")).to_contain_text("cut short")
    button(page, "Settings").click()
    button(page, "Use defaults").click()
    page.get_by_label("Think first").check()
    answered(page, "More")
    with page.expect_download() as download:
        button(page, "Save").click()
    download.value.save_as(saved := tmp_path / download.value.suggested_filename)

    vocabulary, reply = load_model(polite.model).vocabulary, f"<think>{TRACE_TEXT}</think>{ANSWER_TEXT}<|end|>"
    gabctl("shard", saved, "--chat", "-v", polite.model, "-o", "shards")
    ((ids, scored),) = open_shards("shards").train
    asked = "<|user|>Be brief.\n\nHi<|end|><|assistant|>Hello th<|end|><|user|>More<|end|><|assistant|>"
    assert vocabulary.decode(ids).decode() == asked + reply
    assert vocabulary.decode(ids[scored]).decode() == reply
    assert load_chat(saved, vocabulary, 256).turns[-1].thinking == TRACE_TEXT
