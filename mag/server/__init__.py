"""The HTTP server: several APIs over one neutral request, control routes, and their guards."""

from mag.server.app import create_app
from mag.server.options import ServerOptions
from mag.server.thread import ServerThread

__all__ = ["ServerOptions", "ServerThread", "create_app"]
