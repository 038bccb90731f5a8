"""What `mag chat` and the Chat screen share: the conversation, its requests and its looks."""
