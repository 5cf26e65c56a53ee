"""A TCP proxy on loopback that makes a nearby server behave like a distant, unreliable one."""

import contextlib
import socket
import socketserver
import threading
import time


class Proxy(socketserver.ThreadingTCPServer):
    """Attributes may be changed while it runs.

    delay: Seconds added to each request.
    rate: Bytes a second that one connection may carry in each direction, or None.
    cut: Called with the direction ("up" or "down") and each piece. True drops the connection.
    downloaded: Bytes so far.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, upstream_port, delay=0.0, rate=None):
        super().__init__(("127.0.0.1", 0), Connection)
        self.upstream_port, self.delay, self.rate = upstream_port, delay, rate
        self.cut = lambda direction, data: False
        self.downloaded = 0
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.is_new_request = True
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            up = threading.Thread(
                target=self.pump, args=("up", self.request, upstream), daemon=True
            )
            up.start()
            self.pump("down", upstream, self.request)
            up.join()

    def pump(self, direction, source, target):
        proxy, due = self.server, 0.0
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 18)) and not proxy.cut(direction, data):
                if direction == "up" and self.is_new_request:
                    self.is_new_request = False
                    time.sleep(proxy.delay)
                elif direction == "down":
                    self.is_new_request = True
                    proxy.downloaded += len(data)
                if proxy.rate:
                    due = max(due, time.monotonic() - 0.002) + len(data) / proxy.rate
                    time.sleep(max(0, due - time.monotonic()))
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
