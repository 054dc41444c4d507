"""An HTTP proxy on loopback that refuses or holds chosen requests, and passes the others on."""

import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = "hang"


class FaultyProxy:
    """Set `fault` to a function of the method, path and body that returns a status, `HANG`, or None to pass."""

    def __init__(self, port):
        self.fault = lambda method, path, body: None
        self.faulted = []
        """The method and path of each request that was not passed on."""
        self._closed = threading.Event()
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, content = proxy.fault(self.command, self.path, body), b""
                if status is None:
                    with closing(HTTPConnection("127.0.0.1", port)) as server:
                        server.request(self.command, self.path, body, dict(self.headers))
                        response = server.getresponse()
                        status, content = response.status, response.read()
                else:
                    proxy.faulted.append((self.command, self.path))
                if status == HANG:
                    proxy._closed.wait()
                    return
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(content)))
                    self.end_headers()
                    self.wfile.write(content)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.uri = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
