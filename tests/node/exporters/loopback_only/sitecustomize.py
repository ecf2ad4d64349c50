"""Each exporter in a test loads this, which stops it before it looks up or calls another host."""

import os
import sys


def _check(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "::1"):
        os.write(2, f"a test was about to reach {host}\n".encode())
        os._exit(99)


sys.addaudithook(_check)
