"""How `bulwark.tool` reaches the host from a component."""

from contextlib import closing

from bulwark._guest.wasi_http import Call
from bulwark._http import Response, as_connection_error


class WasiClient:
    def post(self, host: str, path: str, body: str) -> Response:
        with as_connection_error(host, path), closing(_call(host, path, body)) as call:
            return Response(call.head(None).status, b"".join(iter(lambda: call.read(None), b"")))

    async def post_async(self, host: str, path: str, body: str) -> Response:
        with as_connection_error(host, path), closing(_call(host, path, body)) as call:
            head, parts = await call.head_async(None), []
            while part := await call.read_async(None):
                parts.append(part)
            return Response(head.status, b"".join(parts))


def _call(host: str, path: str, body: str) -> Call:
    return Call("POST", f"http://{host}{path}", [(b"content-type", b"application/json")], body.encode())
