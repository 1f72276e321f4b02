// Reads the folder that the manifest grants with `files`.

import { resolve } from "node:path";

import { type Descriptor, getDirectories } from "wasi:filesystem/preopens@0.2.0";

import { requireTrial } from "../preload.js";
import { blameWasm, refuse, reportIfWasm, unavailable } from "../problem.js";
import { framesOf } from "../stack.js";
import { concat } from "../web/streams.js";
import { Buffer } from "./buffer.js";
import { fileURLToPath } from "./url.js";

const READ_BYTES = 1n << 20n;
const ERRORS: Record<string, [code: string, text: string]> = {
  "no-entry": ["ENOENT", "no such file or directory"],
  "is-directory": ["EISDIR", "illegal operation on a directory"],
  // How Wasmtime refuses to read a directory.
  "bad-descriptor": ["EISDIR", "illegal operation on a directory"],
  "not-directory": ["ENOTDIR", "not a directory"],
  "not-permitted": ["EACCES", "permission denied"],
  access: ["EACCES", "permission denied"],
};

type Path = string | URL;
export type Options =
  BufferEncoding | { encoding?: BufferEncoding | null; withFileTypes?: boolean; recursive?: boolean } | null;

let granted: [Descriptor, string][] | undefined;

/** The granted folder that holds a path, and the rest of the path. */
function locate(path: string): [Descriptor, string] | undefined {
  requireTrial();
  const absolute = resolve(path);
  for (const [folder, name] of (granted ??= getDirectories())) {
    if (`${absolute}/`.startsWith(`${name}/`)) return [folder, `.${absolute.slice(name.length)}`];
  }
  return undefined;
}

function pathOf(path: Path | number): string {
  if (path === 0 || path === "/dev/stdin")
    refuse("a component has no stdin: the task is the argument of the exported agent");
  if (typeof path === "number") unavailable("a file descriptor");
  return typeof path === "string" ? path : fileURLToPath(path);
}

function systemError(reason: string, syscall: string, path: string): Error {
  const [code, text] = ERRORS[reason] ?? ["EIO", reason];
  return Object.assign(new Error(`${code}: ${text}, ${syscall} '${path}'`), { code, syscall, path });
}

/** The file may well be there natively. A dependency that looks for its configuration expects not to find it. */
function outside(syscall: string, path: string): Error {
  const reason = `${path} is outside the folder that \`files\` under [agent] grants, which a component sees as /data`;
  const error = blameWasm(systemError("no-entry", syscall, path), reason);
  if (framesOf(error).find(({ file }) => file.owner !== "sdk")?.file.owner === "project") reportIfWasm(error);
  return error;
}

function open<Value>(syscall: string, path: string, use: (file: Descriptor) => Value): Value {
  const [folder, rest] = locate(path) ?? [];
  if (!folder || !rest) throw outside(syscall, path);
  let file: Descriptor | undefined;
  try {
    file = folder.openAt({ symlinkFollow: true }, rest, {}, { read: true });
    return use(file);
  } catch (error) {
    const { payload } = error as { payload?: string };
    throw payload ? systemError(payload, syscall, path) : error;
  } finally {
    file?.[Symbol.dispose]();
  }
}

export function readFileSync(path: Path | number, options?: Options): Buffer | string {
  const bytes = open("open", pathOf(path), (file) => {
    const chunks: Uint8Array[] = [];
    for (let offset = 0n; ;) {
      const [chunk, ended] = file.read(READ_BYTES, offset);
      chunks.push(chunk);
      offset += BigInt(chunk.length);
      if (ended) return concat(chunks);
    }
  });
  const encoding = typeof options === "string" ? options : options?.encoding;
  // The engine decodes far faster than the `buffer` package.
  if (encoding === "utf8" || encoding === "utf-8") return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
  return encoding ? Buffer.from(bytes.buffer).toString(encoding) : Buffer.from(bytes.buffer);
}

export function readdirSync(path: Path, options?: Options): string[] {
  if (typeof options === "object" && (options?.withFileTypes || options?.recursive)) {
    unavailable("readdir with withFileTypes or recursive");
  }
  return open("scandir", pathOf(path), (folder) => {
    const entries = folder.readDirectory();
    const names: string[] = [];
    for (let entry; (entry = entries.readDirectoryEntry());) names.push(entry.name);
    entries[Symbol.dispose]();
    // The disk's order differs between machines.
    return names.sort();
  });
}

export function existsSync(path: Path): boolean {
  if (!locate(pathOf(path))) return false;
  try {
    return open("access", pathOf(path), () => true);
  } catch {
    return false;
  }
}
