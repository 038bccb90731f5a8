"""Replies in Harmony, the format of gpt-oss: runs of messages, each on a channel."""
