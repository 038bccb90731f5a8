"""Conversations to tokens, and tokens back to reasoning, text and tool calls."""

from mag.chat.conversation import Conversation, Message, Tool, ToolCall
from mag.chat.format import ChatFormat, Prompt, user_prompt

__all__ = ["ChatFormat", "Conversation", "Message", "Prompt", "Tool", "ToolCall", "user_prompt"]
