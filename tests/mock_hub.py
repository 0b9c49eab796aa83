"""A Hugging Face Hub on loopback that stores files in Xet, as the real one does, and a process that is its client."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34
_CHUNK = 1 << 16


@lru_cache(4)
def _digests(content):
    """Its SHA-256, and what stands in for its hash in Xet."""
    digest = hashlib.sha256(content).hexdigest()
    return digest, hashlib.sha256(digest.encode()).hexdigest()


def _xorb(content):
    """Chunks that are not compressed, each after its head: a version, its two sizes, and the compression."""
    chunks = [content[start : start + _CHUNK] for start in range(0, len(content), _CHUNK)]
    sizes = [len(chunk).to_bytes(3, "little") for chunk in chunks]
    return len(chunks), b"".join(b"\0" + size + b"\0" + size + chunk for size, chunk in zip(sizes, chunks, strict=True))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        status, headers, content = (hub.status, {}, b"") if hub.status else self._answer(hub, path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    do_POST = do_CONNECT = do_GET

    def _answer(self, hub, path):
        by_hash = {_digests(content)[1]: content for content in hub.files.values()}
        repository, _, rest = path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        if (content := hub.files.get(f"{repository}/{name}")) is not None:
            headers = {"X-Repo-Commit": COMMIT if revision == "main" else revision}
            headers["ETag"] = f'"{_digests(content)[0]}"'
            if name.endswith(".safetensors"):
                headers["X-Xet-Hash"] = next(key for key, stored in by_hash.items() if stored is content)
                headers["X-Xet-Refresh-Route"] = f"{hub.address}/token"
            return 200, headers, content
        if path == "/token":
            token = {"casUrl": hub.address, "accessToken": "a", "exp": int(time.time()) + 3600}
            names = "X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration"
            return 200, dict(zip(names, token.values(), strict=True)), json.dumps(token).encode()
        kind, _, key = path.removeprefix("/v1").strip("/").partition("/")
        if kind not in ("reconstructions", "reconstruction", "xorbs") or key not in by_hash:
            return 404, {}, b""
        chunks, xorb = _xorb(by_hash[key])
        if kind == "xorbs":
            return 206, {}, xorb
        if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return 416, {}, b""
        span = {"start": 0, "end": chunks}
        fetch = {"range": span, "url": f"{hub.address}/xorbs/{key}", "url_range": {"start": 0, "end": len(xorb) - 1}}
        terms = [{"hash": key, "unpacked_length": len(by_hash[key]), "range": span}]
        return (
            200,
            {},
            json.dumps({"offset_into_first_range": 0, "terms": terms, "fetch_info": {key: [fetch]}}).encode(),
        )

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(files=None, *, status=None, tls=None):
    """`files` has bytes by `OWNER/NAME/FILE`. With `status`, that answers every request. `asked` lists the paths."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        if tls:
            hub.socket = tls.wrap_socket(hub.socket, server_side=True)
        hub.files, hub.status, hub.asked = files or {}, status, []
        hub.address = f"{'https' if tls else 'http'}://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def as_client(program, *arguments, endpoint, home, **variables):
    """In a process with an empty home folder and no settings, since the hub's client reads those once."""
    kept = ("PATH", "SYSTEMROOT", "PYTHONPATH", "OMP_NUM_THREADS")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment |= {"HOME": str(home), "USERPROFILE": str(home), "HF_ENDPOINT": endpoint} | variables
    done = subprocess.run([sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
