export const NATIVE_HINT =
  'run the agent natively instead, with `command = ["node", "…"]` under [agent]; see docs/concepts/native-agents.md';

/** Something that the user can put right. Any other exception is the builder's own failure. */
export class Mistake extends Error {
  override name = "Mistake";

  constructor(
    message: string,
    readonly hint: string,
  ) {
    super(message.replace(/\s+/g, " "));
  }
}
