// For code outside the TypeScript package, with the linter that it installs.
import { createRequire } from "node:module";

const require = createRequire(import.meta.dirname + "/../sdk/typescript/");

const browserGlobals = `
  AbortController FormData Path2D ResizeObserver TextDecoderStream URLSearchParams addEventListener clearTimeout console
  devicePixelRatio document fetch getComputedStyle getSelection history location matchMedia navigator requestAnimationFrame
  scrollTo scrollY sessionStorage setTimeout`;

export default [
  require("@eslint/js").configs.recommended,
  ...require("typescript-eslint").configs.recommended.map((config) => ({ ...config, files: ["**/*.ts"] })),
  { languageOptions: { globals: { process: "readonly" } } },
  {
    files: ["host/report/web/*.js"],
    languageOptions: { globals: Object.fromEntries(browserGlobals.trim().split(/\s+/).map((name) => [name, "readonly"])) },
  },
];
