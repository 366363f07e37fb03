"""A LangGraph thread whose last run did not finish."""

from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

_INTERRUPTED = "This call was interrupted, and has no result. It may or may not have taken effect."


def last_id(messages: list[Any]) -> str | None:
    return messages[-1].id if messages else None


def has_new_message(messages: list[Any], began_with: str | None) -> bool:
    return (
        bool(messages) and isinstance(messages[-1], HumanMessage) and messages[-1].id != began_with
    )


def answer_open_calls(messages: list[Any]) -> list[Any]:
    """An update that gives each tool call a result, or a provider would refuse the history."""
    answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    mended: list[Any] = []
    for message in messages:
        mended.append(message)
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            if call["id"] not in answered:
                mended.append(
                    ToolMessage(
                        _INTERRUPTED, tool_call_id=call["id"], name=call["name"], status="error"
                    )
                )
    return [RemoveMessage(id=REMOVE_ALL_MESSAGES), *mended] if len(mended) > len(messages) else []
