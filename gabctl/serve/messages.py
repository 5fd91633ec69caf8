"""The messages of a chat request."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gabctl.serve.refusals import Refusal, refuse_if
from gabctl.tokenizer import Message, ToolCall
from gabctl.tokenizer.calls import json_list
from gabctl.tokenizer.messages import Traced


class _ContentPart(Struct):
    type: str
    text: str = ""


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None

    def to_call(self) -> ToolCall:
        name, arguments = self.function.name, self.function.arguments or {}
        try:
            parsed = msgspec.json.decode(arguments, type=dict[str, Any]) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            cause = f"the arguments of an earlier call to {name} are not a JSON object: {error}"
            raise Refusal(f"{cause}. Mend that call, or leave it out.", param="messages") from None
        return ToolCall(name, parsed, self.id)


class RequestMessage(Traced):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_ContentPart] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def to_message(self) -> Message:
        content = self.content
        if self.role == "function":
            raise Refusal("the role function is retired. Use tools, and the role tool.", param="messages")
        if content is None and self.role != "assistant":
            raise Refusal(f"a {self.role} message needs its content.", param="messages")
        if isinstance(content, list):
            refuse_if(any(part.type != "text" for part in content), "messages", "read anything but text")
            content = "".join(part.text for part in content)
        message = Message("system" if self.role == "developer" else self.role, content or "")
        if self.role == "assistant":
            return replace(message, thinking=self.trace, tool_calls=[call.to_call() for call in self.tool_calls or ()])
        return replace(message, tool_call_id=self.tool_call_id, name=self.name) if self.role == "tool" else message


def without_tools(messages: Sequence[Message]) -> list[Message]:
    """For a template that has no tools: a call is the text of its reply, and the user tells the results."""
    plain: list[Message] = []
    told = False  # whether the last message was a result, which the user's next one joins so that turns alternate
    for message in messages:
        if told and message.role in ("tool", "user"):
            plain[-1] = Message("user", f"{plain[-1].content}\n\n{message.content}")
        elif message.role == "tool":
            plain.append(Message("user", message.content))
        elif message.tool_calls:
            plain.append(
                replace(message, content=message.content + json_list().write(message.tool_calls), tool_calls=())
            )
        else:
            plain.append(message)
        told = message.role == "tool"
    return plain
