"""Conversations to tokens, and tokens back to reasoning, text and tool calls."""

from mag.chat.conversation import Conversation, Message, Tool, ToolCall
from mag.chat.format import ChatFormat, RenderedPrompt, user_prompt

__all__ = [
    "ChatFormat",
    "Conversation",
    "Message",
    "RenderedPrompt",
    "Tool",
    "ToolCall",
    "user_prompt",
]
