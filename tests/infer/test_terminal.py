"""Chat in a real pseudo-terminal."""

import json
import os
import re

import pexpect
import pytest

from tests.conftest import command
from tests.infer import models

PROMPT = "\x1b[?2004h"  # the editor turns bracketed paste on whenever it is ready


class Terminal:
    def __init__(self, folder, *arguments, **environment):
        program, *rest = command("chat", *arguments)
        inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        env = inherited | {"TERM": "xterm", "XDG_STATE_HOME": str(folder)} | environment
        self.child = pexpect.spawn(program, rest, cwd=folder, env=env, encoding="utf-8", timeout=120)
        self.child.delaybeforesend = None
        self.wait()

    def wait(self):
        self.child.expect_exact(PROMPT)
        return self.child.before

    def enter(self, keys):
        """What is shown between sending a line and the next prompt."""
        self.child.send(keys + "\r")
        return self.wait().rpartition("\x1b[?2004l")[2]

    def status(self):
        self.child.expect(pexpect.EOF)
        self.child.close()
        assert "Traceback" not in self.child.before
        return self.child.exitstatus


@pytest.fixture
def terminal(tmp_path):
    opened = []
    yield lambda *arguments, **env: opened.append(Terminal(tmp_path, *arguments, **env)) or opened[-1]
    for one in opened:
        one.child.close(force=True)


def saved(chat, folder):
    chat.enter("/save --force chat")
    return [message["content"] for message in json.loads((folder / "chat.jsonl").read_text())["messages"]]


def test_a_reply_has_a_dim_trace_an_inert_answer_and_a_status(terminal, tmp_path, gabctl):
    model = models.polite(tmp_path / "m.safetensors")
    chat = terminal("-m", model, "--system", "Be brief.")
    assert "Thinking" not in chat.enter("Hi")
    chat.child.send("/th")
    chat.child.expect_exact("Think before answering")  # the completion menu
    assert "Thinking is on" in chat.enter("\t on")
    shown = chat.enter("Again")
    assert models.TRACE_TEXT in "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", shown, re.DOTALL))
    assert f"\r\n\r\n\x1b[0m{models.SHOWN_ANSWER}\r\n" in shown and "\x1b[2J" not in shown
    assert re.search(r"10 tokens · [\d,]+ tokens/s · context \d+/256", shown)

    assert "Saved 4 messages" in chat.enter("/save my chat.jsonl")
    assert "already exists" in chat.enter("/save my chat.jsonl")
    chat.child.sendeof()
    assert chat.status() == 0
    shards = gabctl("shard", "my chat.jsonl", "--chat", "-v", model, "-o", "data", "--val-fraction", 0, "--json").json
    assert shards["documents"] == 1

    later = terminal("-m", model, NO_COLOR="1")
    assert "Loaded 4 messages" in later.enter(
        "\x12/save my\r\x01\x1b[3~\x1b[3~\x1b[3~\x1b[3~\x1b[3~/load"
    )  # from history
    assert (tmp_path / "gabctl" / "history").stat().st_mode & 0o777 == 0o600
    assert saved(later, tmp_path)[::4] == ["Be brief.", f"<think>{models.TRACE_TEXT}</think>{models.ANSWER_TEXT}"]
    later.child.send("/quit\r")
    assert later.status() == 0


def test_messages_take_several_lines_and_commands_edit_the_chat(terminal, tmp_path):
    chat = terminal("-m", models.chaotic(tmp_path / "m.safetensors", 256), "--seed", 1, "--no-history")
    assert "nothing to undo" in chat.enter("/undo")
    assert "Did you mean /temperature?" in chat.enter("/temprature 1")
    assert "could be /top-k or /top-p" in chat.enter("/top 1")
    assert "between 0 and 1" in chat.enter("/top-p 7")
    assert "whole number" in chat.enter("/top-k many")
    assert "No such file" in chat.enter("/load nothing")
    assert "name a file" in chat.enter("/save .")
    assert "/retry" in chat.enter("/help")
    chat.enter("/limit 5")
    assert re.search(r"limit +5\r", chat.enter("/settings"))

    for keys in "a\x1b\rb", "c\\\rd", '"""e\r\rf"""', "\x1b[200~/g\rh\x1b[201~", "//i":
        assert "context" in chat.enter(keys)
    before = saved(chat, tmp_path)
    assert before[::2] == ["a\nb", "c\nd", "e\n\nf", "/g\nh", "/i"]
    assert "Shorten it" in chat.enter("\x1b[200~" + "word " * 300 + "\x1b[201~")
    chat.enter("/retry")
    retried = saved(chat, tmp_path)
    assert retried[:-1] == before[:-1] and retried[-1] != before[-1]

    chat.enter("/temp 0")
    chat.enter("/reset")
    for keys in "One", "Two":
        chat.enter(keys)
    straight = saved(chat, tmp_path)
    for keys in "/undo", "Other", "/undo", "Two":
        chat.enter(keys)
    assert saved(chat, tmp_path) == straight and len(straight) == 4
    assert not (tmp_path / "gabctl").exists()


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(terminal, tmp_path):
    chat = terminal("-m", models.endless(tmp_path / "m.safetensors", 200_000), "--max-tokens", 199_000)
    chat.child.send("Hi\r")
    chat.child.expect_exact("on and")
    chat.child.sendintr()
    assert "stopped" in chat.wait()
    chat.child.send("half a line\x03")
    chat.wait()
    chat.enter("/limit 3")
    assert "on and on \r\n" in chat.enter("More")
    first, stopped, second, _ = saved(chat, tmp_path)
    assert (first, stopped[:7], second) == ("Hi", "on and ", "More")


def test_a_reply_that_never_leaves_its_trace_is_shown_once(terminal, tmp_path):
    model = models.scripted(tmp_path / "m.safetensors", [["<think>", b"Just this.", "<|end|>"]])
    chat = terminal("-m", model, "--think")
    assert chat.enter("Hi").count("Just this.") == 1
    assert saved(chat, tmp_path) == ["Hi", "Just this."]


def test_a_new_system_message_holds_for_the_whole_chat(terminal, tmp_path):
    flags = "-m", models.chaotic(tmp_path / "m.safetensors", 256), "--temperature", 0, "--max-tokens", 6
    chat = terminal(*flags, "--system", "Be brief.")
    assert "Be brief." in chat.enter("/system")
    chat.enter("Hi")
    brief = saved(chat, tmp_path)
    chat.enter("/system Speak\x1b\rin rhyme.")
    chat.enter("/retry")
    rhymed = saved(chat, tmp_path)
    assert rhymed[:2] == ["Speak\nin rhyme.", "Hi"] and rhymed[2] != brief[2]
    assert "no system message" in chat.enter("/system none")
    assert saved(chat, tmp_path) == rhymed[1:]
    chat.enter("/sys Be brief.")
    chat.enter("/retry")
    assert saved(chat, tmp_path) == brief


def test_a_chat_can_be_saved_after_its_model_was_overwritten(terminal, tmp_path):
    chat = terminal("-m", model := models.polite(tmp_path / "m.safetensors"))
    chat.enter("Hi")
    os.truncate(model, 0)
    assert "/save FILE keeps it" in chat.enter("Again")
    assert saved(chat, tmp_path) == ["Hi", models.ANSWER_TEXT]
    chat.child.sendeof()
    assert chat.status() == 1
