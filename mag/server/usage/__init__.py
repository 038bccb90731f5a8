"""What the server keeps of requests: history, labelled series, and the log of errors."""
