import rewritePattern from "regexpu-core";

/** The characters of each Unicode property that a script names. They come from a package, so no build depends on Node's own tables. */
export function unicodeProperties(script: string): Record<string, string> {
  const properties: Record<string, string> = {};
  for (const escape of new Set(script.match(/\\[pP]\{[\w=]+\}/g))) {
    try {
      const pattern = rewritePattern(escape, "u", { unicodePropertyEscapes: "transform" });
      properties[escape] = pattern.replace(/^\[(.*)\]$/s, "$1");
    } catch {
      // It is not a property of single characters, and may not be in a pattern at all.
    }
  }
  return properties;
}
