"""HTML, as the text that a browser shows."""

import re
from collections.abc import Iterator
from functools import partial

from selectolax.lexbor import LexborHTMLParser, LexborNode

from gabctl.data.corpus.blocks import LARGEST_RECORD, Block, Parsed
from gabctl.data.corpus.sources import Stream, Unreadable

_UNSEEN = re.compile("head|script|style|template|noscript|svg|canvas|iframe|object|audio|video|select|datalist")
_HIDING_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_SPACE = re.compile(r"[ \t\n\f\r]+")
# What sets an element off from its neighbours. Where two meet, the later in this order wins.
_GAPS = {
    "": "",
    " ": "",
    "\t": "td th",
    "\n": "div ul ol li tr dt dd caption figcaption summary legend address form fieldset details "
    "article aside section header footer main nav center",
    "\n\n": "p h1 h2 h3 h4 h5 h6 pre blockquote table figure hr dl",
}
_GAP_OF = {tag: gap for gap, tags in _GAPS.items() for tag in tags.split()}
_wider = partial(max, key=list(_GAPS).index)


def _is_unseen(node: LexborNode) -> bool:
    attributes = node.attributes
    style = attributes.get("style") or ""
    return bool(_UNSEEN.fullmatch(node.tag or "") or "hidden" in attributes or _HIDING_STYLE.search(style))


def _runs(body: LexborNode) -> Iterator[tuple[str, str]]:
    """In the page's order, each gap that is due and any text after it."""
    # A node and whether it is preformatted, or the gap after an open element. Pages nest too deeply to recurse.
    stack: list[tuple[LexborNode, bool] | str] = [(body, False)]
    while stack:
        if isinstance(top := stack.pop(), str):
            yield top, ""
            continue
        node, preformatted = top
        if node.is_text_node and preformatted:
            yield "", node.text_content or ""
        elif node.is_text_node:
            text = _SPACE.sub(" ", node.text_content or "")
            yield " " * text.startswith(" "), text.strip(" ")
            yield " " * text.endswith(" "), ""
        elif node.tag == "br":
            yield "", "\n"
        elif node.is_element_node and not _is_unseen(node):
            gap = _GAP_OF.get(node.tag or "", "")
            yield gap, ""
            preformatted = preformatted or node.tag in ("pre", "textarea")
            stack += [gap, *reversed([(child, preformatted) for child in node.iter(include_text=True)])]


def visible_text(page: bytes) -> str:
    body = LexborHTMLParser(page, encoding=True).body
    parts, due = ["\n"], ""
    for gap, text in _runs(body) if body else ():
        due = _wider(due, gap)
        if text:
            if parts[-1].endswith("\n") or text == "\n":  # that line break serves as the first of the gap's
                due = due.strip(" ").removeprefix("\n")
            parts += due, text
            due = ""
    return "".join(parts).lstrip("\n\t").rstrip("\n")


def _parse_page(name: str, page: bytes, parsed: Parsed) -> None:
    text = visible_text(page)
    if "\ufffd" in text and "\ufffd".encode() not in page and not re.search(rb"(?i)&#(xfffd|65533)", page):
        parsed.reject(name, "the page is not in the encoding that it declares, or UTF-8. Save it as UTF-8")
    else:
        parsed.add(text.encode())


def read_page(stream: Stream, *_: object) -> Iterator[Block]:
    page = stream.read(LARGEST_RECORD + 1)
    if len(page) > LARGEST_RECORD:
        raise Unreadable(f"the page is over {LARGEST_RECORD >> 20} MiB long. Split it")
    yield Block(partial(_parse_page, stream.source.name, page), len(page), stream.position)
