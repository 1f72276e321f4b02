import { resolve } from "node:path";

export const { URL, URLSearchParams } = globalThis;

export function fileURLToPath(url: string | URL): string {
  const { protocol, pathname } = new URL(String(url));
  if (protocol !== "file:") throw new TypeError("The URL must be of scheme file");
  return decodeURIComponent(pathname);
}

export function pathToFileURL(path: string): URL {
  return new URL(`file://${resolve(path).replace(/[%?#\\]/g, encodeURIComponent)}${/.\/$/.test(path) ? "/" : ""}`);
}
