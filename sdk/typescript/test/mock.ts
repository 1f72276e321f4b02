import { once } from "node:events";
import { createServer, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import type { TestContext } from "node:test";

interface Mock {
  requests: { host?: string; path?: string; type?: string; body: string }[];
  respond: (response: ServerResponse) => void;
  answer(status: number, body: string): void;
}

/** Puts the test inside Bulwark, with a server whose answers the test sets. */
export async function mockBulwark(t: TestContext, mode: "trial" | "recording"): Promise<Mock> {
  const mock: Mock = {
    requests: [],
    respond: (response) => response.end("null"),
    answer(status, body) {
      mock.respond = (response) => response.writeHead(status).end(body);
    },
  };
  const server = createServer((request, response) => {
    void text(request).then((body) => {
      mock.requests.push({
        host: request.headers.host,
        path: request.url,
        type: request.headers["content-type"],
        body,
      });
      mock.respond(response);
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  process.env.BULWARK_TOOLS = `127.0.0.1:${(server.address() as AddressInfo).port}`;
  if (mode === "recording") process.env.BULWARK_RECORDING = "1";
  t.after(() => {
    delete process.env.BULWARK_TOOLS;
    delete process.env.BULWARK_RECORDING;
    server.close().closeAllConnections();
  });
  return mock;
}
