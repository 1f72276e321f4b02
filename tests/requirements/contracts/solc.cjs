#!/usr/bin/env node
// Gives npm's `solc` package the command line of the native compiler, so that Forge compiles without a download.
const fs = require("node:fs");
const solc = require("solc");

function readImport(path) {
  return fs.existsSync(path) ? { contents: fs.readFileSync(path, "utf8") } : { error: "File not found." };
}

if (process.argv.includes("--version")) {
  process.stdout.write(`solc, the solidity compiler commandline interface\nVersion: ${solc.version()}\n`);
} else {
  process.stdout.write(solc.compile(fs.readFileSync(0, "utf8"), { import: readImport }));
}
