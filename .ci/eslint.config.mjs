// For JavaScript outside the TypeScript package, with the linter that it installs.
import js from "../sdk/typescript/node_modules/@eslint/js/src/index.js";

export default [js.configs.recommended, { languageOptions: { globals: { process: "readonly" } } }];
