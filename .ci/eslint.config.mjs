// For code outside the TypeScript package, with the linter that it installs.
import { createRequire } from "node:module";

const require = createRequire(import.meta.dirname + "/../sdk/typescript/");

const browserGlobals = `
  AbortController AbortSignal Blob Event FormData Path2D ResizeObserver TextDecoderStream URL URLSearchParams
  addEventListener clearTimeout console devicePixelRatio document fetch getComputedStyle history location matchMedia
  requestAnimationFrame scrollTo scrollY sessionStorage setTimeout`;

export default [
  require("@eslint/js").configs.recommended,
  ...require("typescript-eslint").configs.recommended.map((config) => ({ ...config, files: ["**/*.ts"] })),
  { languageOptions: { globals: { process: "readonly" } } },
  {
    files: ["host/report/web/*.js"],
    languageOptions: { globals: Object.fromEntries(browserGlobals.trim().split(/\s+/).map((name) => [name, "readonly"])) },
  },
];
