// Node ends on a rejection that nothing handles, and the engine says nothing of one. So the promises of `fetch` and
// of the project's async functions are of a subclass: `await` then has to call their `then`, where it can be seen.

import { afterMicrotasks, crash } from "./loop.js";
import { emit } from "./process.js";

const handled = new WeakSet<object>();
let unwatched = false;

class Watched<Value> extends Promise<Value> {
  constructor(executor: ConstructorParameters<typeof Promise<Value>>[0]) {
    super(executor);
    if (unwatched) return;
    // This `then` makes a promise too, which must not be watched in its turn.
    unwatched = true;
    void super.then(undefined, (error: unknown) => {
      afterMicrotasks(() => {
        if (!handled.has(this) && !emit("unhandledRejection", error, this)) crash(error);
      });
    });
    unwatched = false;
  }

  override then<Fulfilled = Value, Rejected = never>(
    onFulfilled?: ((value: Value) => Fulfilled | PromiseLike<Fulfilled>) | null,
    onRejected?: ((reason: unknown) => Rejected | PromiseLike<Rejected>) | null,
  ): Promise<Fulfilled | Rejected> {
    handled.add(this);
    return super.then(onFulfilled, onRejected);
  }
}

export function watch<Value>(promise: Promise<Value>): Promise<Value> {
  return new Watched((resolve, reject) => void promise.then(resolve, reject));
}
