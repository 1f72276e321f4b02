// Uses of `fetch` whose results must be the same as in Node. They run under the fault `wire`.

const url = (path: string) => `${process.env.WEB_URL}${path}`;

interface Echo {
  method: string;
  headers: Record<string, string | undefined>;
  body: string;
}

async function echo(input: string | Request, init?: RequestInit): Promise<unknown[]> {
  const { method, headers, body } = (await (await fetch(input, init)).json()) as Echo;
  const boundary = headers["content-type"]?.split("boundary=")[1] ?? "\0";
  return [method, headers["content-type"] ?? "", body].map((text) => text.replaceAll(boundary, "BOUNDARY"));
}

async function failure(work: Promise<unknown>): Promise<unknown> {
  try {
    return { returned: await work };
  } catch (error) {
    const { name, message, cause } = error as Error & { cause?: { code?: string } };
    return [error instanceof Error, name, message, cause?.code ?? null];
  }
}

export async function bodies() {
  const form = new FormData();
  form.append('a "b"', "one\ntwo");
  form.append("file", new Blob(["é"], { type: "text/plain" }), "e.txt");
  const bytes = new TextEncoder().encode("[bytes]");
  const kinds = [
    "é",
    bytes.subarray(1, 6),
    bytes.buffer,
    Buffer.from("buffer"),
    new URLSearchParams({ a: "b c" }),
    form,
  ];
  const streams = [new Blob(["blob"], { type: "a/b" }), new Blob(["stream"]).stream()];
  return Promise.all(
    [...kinds, ...streams].map((body) => echo(url("/echo"), { method: "POST", body, duplex: "half" })),
  );
}

export async function largeBody() {
  const [, , body] = await echo(url("/echo"), { method: "POST", body: "é".repeat(200_000) });
  return body === "é".repeat(200_000);
}

export async function requests() {
  const request = new Request(url("/echo"), { method: "post", body: "twice" });
  return [await echo(request.clone()), await echo(request), request.bodyUsed];
}

export async function responses() {
  const response = await fetch(url("/text#part"));
  const copy = response.clone();
  const head = [
    response.status,
    response.statusText,
    response.ok,
    response.headers.get("x-note"),
    new URL(response.url).hash,
  ];
  const empty = await fetch(url("/empty"));
  return [
    head,
    await response.text(),
    [...new Uint8Array(await copy.arrayBuffer())],
    await failure(response.text()),
    empty.body,
  ];
}

export async function redirects() {
  const post = { method: "POST", body: "kept" };
  const followed = await fetch(url("/moved?status=302&to=/text"), post);
  return {
    followed: [followed.redirected, new URL(followed.url).pathname, await followed.text()],
    kept: await echo(url("/moved?status=307&to=/echo"), post),
    manual: (await fetch(url("/moved?status=302&to=/text"), { ...post, redirect: "manual" })).status,
    refused: await failure(fetch(url("/moved?status=302&to=/text"), { ...post, redirect: "error" })),
    endless: await failure(fetch(url("/loop"))),
  };
}

export async function gzip() {
  return (await fetch(url("/gzip"))).text();
}

export async function stream() {
  const { body } = await fetch(url("/events"));
  let text = "";
  for await (const piece of body?.pipeThrough(new TextDecoderStream()) ?? []) text += piece;
  return text;
}

export async function abortsBeforeTheHead() {
  const controller = new AbortController();
  const pending = fetch(url("/slow"), { signal: controller.signal });
  setTimeout(() => controller.abort(new RangeError("mine")), 20);
  return [
    await failure(pending),
    await failure(fetch(url("/slow"), { signal: AbortSignal.abort() })),
    await failure(
      fetch(url("/slow"), { signal: AbortSignal.any([new AbortController().signal, AbortSignal.timeout(20)]) }),
    ),
  ];
}

export async function abortsInTheBody() {
  const controller = new AbortController();
  const reader = (await fetch(url("/stall"), { signal: controller.signal })).body?.getReader();
  if (!reader) throw new Error("no body");
  const first = await reader.read();
  setTimeout(() => controller.abort(), 20);
  return [new TextDecoder().decode(first.value as Uint8Array), await failure(reader.read())];
}

export async function breaks() {
  return [
    await failure(fetch(url("/reset"))),
    await failure(fetch(url("/cut")).then((response) => response.text())),
    await failure(fetch("not a url")),
    await failure(fetch(url("/text"), { body: "x" })),
  ];
}

export async function concurrent() {
  const slow = new AbortController();
  const first = await Promise.race(
    ["/slow", "/text"].map((path) => fetch(url(path), { signal: slow.signal }).then(() => path)),
  );
  slow.abort();
  return first;
}

export async function dataUrl() {
  return (await fetch("data:text/plain;base64,w6k=")).text();
}
