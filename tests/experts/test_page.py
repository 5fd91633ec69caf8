"""The page of `experts show`, in headless Chromium."""

from pathlib import Path

from playwright.sync_api import expect

from tests.experts.test_show import rigged  # noqa: F401
from tests.serve.test_page import browser, page  # noqa: F401

HOSTILE = '</script><script>document.title = "ran"</script><!-- <img src=x> $data &lt; naïve 日本語 🙂\n\tend'


def backgrounds(spans):
    return spans.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)")


def test_text_stays_text_and_is_coloured_by_the_expert_and_block_that_are_picked(gabctl, rigged, page):  # noqa: F811
    Path(name := "<b>bold.txt").write_text(HOSTILE)
    gabctl("experts", "show", rigged, "sevens.txt", name, "-o", "page.html", "--block", 1)
    page.goto(Path("page.html").resolve().as_uri())
    assert page.locator(".text").all_text_contents() == ["ab7" * 20, HOSTILE]
    assert page.title() == f"Experts of {rigged}" and not page.locator("img, b").count()
    expect(page.locator("h3").nth(1)).to_contain_text(name)

    assert len(set(backgrounds(page.locator(".text span")))) > 1
    page.get_by_role("slider").fill("0")
    assert len(set(backgrounds(page.locator(".text span")))) == 1
    page.get_by_role("button", name="Expert 2").click()
    spans = page.locator(".text span")
    clear = backgrounds(spans)[0]
    assert [colour != clear for colour in backgrounds(spans)] == [text == "7" for text in spans.all_text_contents()]
    assert page.locator(".map").first.locator(".current td").nth(3).get_attribute("class") == "dead"
