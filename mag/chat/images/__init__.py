"""Images in a conversation: from what a client sent to their tokens in the prompt."""
