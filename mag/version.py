"""The version of mag."""

__version__ = "0.1.0"
USER_AGENT = f"mag/{__version__}"  # a server's log and history name a client by it
