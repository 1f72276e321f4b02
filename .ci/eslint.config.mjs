// For code outside the TypeScript package, with the linter that it installs.
import { createRequire } from "node:module";

const require = createRequire(import.meta.dirname + "/../sdk/typescript/");

export default [
  require("@eslint/js").configs.recommended,
  ...require("typescript-eslint").configs.recommended.map((config) => ({ ...config, files: ["**/*.ts"] })),
  { languageOptions: { globals: { process: "readonly" } } },
];
