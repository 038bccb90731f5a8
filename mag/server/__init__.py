"""The HTTP server: three APIs over one conversation, control routes, and their guards."""

from mag.server.app import create_app
from mag.server.options import ServerOptions
from mag.server.thread import ServerThread

__all__ = ["ServerOptions", "ServerThread", "create_app"]
