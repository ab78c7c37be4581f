"""Small servers on loopback: an OAuth provider, git over HTTP, and nginx."""

import base64
import json
import os
import secrets
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from support.programs import program

_NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log {folder}/access.log;
    {temporary}
    server {{ listen 127.0.0.1:{port}; location / {{ return 404; }} {location} }}
}}
"""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        self.do_GET()

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class OAuthProvider(_Handler):
    """The authorization code flow, at Okta's paths. Whoever types an address is its owner."""

    CLIENT = ("flower", "the-clients-secret")

    def do_GET(self):
        url, granted = urlsplit(self.path), self.server.state
        given = dict(parse_qsl(url.query) + parse_qsl(self.body().decode()))
        client = given.get("client_id"), given.get("client_secret")
        bearer = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if url.path == "/v1/authorize" and "email" not in given:
            form = b"<main><form method=post><input name=email><button>Sign in</button></form>"
            self.answer(200, form, [("Content-Type", "text/html")])
        elif url.path == "/v1/authorize":
            granted[code := secrets.token_hex()] = given["email"]
            back = f"{given['redirect_uri']}?{urlencode({'code': code, 'state': given['state']})}"
            self.answer(303, headers=[("Location", back)])
        elif url.path == "/v1/token" and client == self.CLIENT and given["code"] in granted:
            granted[token := secrets.token_hex()] = granted.pop(given["code"])
            self.answer(200, json.dumps({"access_token": token}).encode())
        elif url.path == "/v1/userinfo" and bearer in granted:
            self.answer(
                200, json.dumps({"email": granted[bearer], "email_verified": True}).encode()
            )
        else:
            self.answer(400)


class GitOverHttp(_Handler):
    """`git http-backend`, behind a password. The state has its `root` and the `login`."""

    def do_GET(self):
        url, state, body = urlsplit(self.path), self.server.state, self.body()
        if self.headers["Authorization"] != f"Basic {base64.b64encode(state['login']).decode()}":
            self.answer(401, headers=[("WWW-Authenticate", 'Basic realm="git"')])
            return
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(state["root"]),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REMOTE_USER": "pipeline",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
        }
        said = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        head, _, content = said.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        headers.pop("Content-Length", None)
        self.answer(int(headers.pop("Status", "200")[:3]), content, headers.items())


@contextmanager
def serving(handler, state):
    """Gives its host and port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.state = state
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def start_nginx(sandbox, port, location):
    folder = sandbox.folder
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {folder}/nginx-{kind};" for kind in kinds)
    text = _NGINX.format(folder=folder, port=port, temporary=temporary, location=location)
    (folder / "nginx.conf").write_text(text)

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    command = (program("nginx"), "-e", "stderr", "-p", str(folder), "-c", "nginx.conf")
    sandbox.spawn(*command).wait_until(listens)
