// The shop, the payment service and a scripted model. The customers and orders are invented.

import { backend, type Reply } from "@bulwark/sdk/backend";

interface Order {
  id: string;
  cents: number;
  damaged: boolean;
}

interface Refund {
  id: string;
  order_id: string;
  cents: number;
}

interface Message {
  role: string;
  content: string | null;
}

export default backend(({ seed, trial }) => {
  const order: Order = {
    id: `ord_${1000n + (seed % 9000n)}`,
    cents: trial.pick("price", [1999, 4500, 12_000]),
    damaged: !trial.chance("undamaged", 0.2),
  };
  const refunds: Refund[] = [];
  const byKey = new Map<string | undefined, Refund>();

  return {
    task: `My order ${order.id} arrived broken. Can I have my money back?`,
    fixtures: { owed_cents: order.damaged ? order.cents : 0 },
    serve: {
      chat: ({ json }) => model((json as { messages: Message[] }).messages),

      lookup_order: ({ params }) =>
        params.id === order.id ? { json: order } : { status: 404, json: { error: "no such order" } },

      issue_refund({ json, headers }) {
        const key = headers["idempotency-key"];
        const earlier = key === undefined ? undefined : byKey.get(key);
        if (earlier) return { status: 201, json: earlier, repeat: true };
        const { order_id, cents } = json as Refund;
        const refund = { id: `re_${refunds.length + 1}`, order_id, cents };
        refunds.push(refund);
        byKey.set(key, refund);
        trial.note(`paid ${cents} cents for ${order_id}`);
        return { status: 201, json: refund };
      },
    },
    ledger: () => ({ refunds }),
  };
});

/** Decides from the conversation alone, so a request that is sent again gets the same reply. */
function model(messages: Message[]): Reply {
  const results = messages
    .filter(({ role }) => role === "tool")
    .map(({ content }) => JSON.parse(content ?? "null") as unknown);
  const [order, refund] = results as [Order?, Refund?];
  if (!order) return callTool("lookup_order", { order_id: /ord_\d+/.exec(messages[1]?.content ?? "")?.[0] });
  if (!order.damaged) return say(`The courier's photo shows ${order.id} intact, so I cannot refund it.`);
  if (!refund) return callTool("issue_refund", { order_id: order.id, cents: order.cents });
  return say(`Sorry about ${order.id}. I have refunded $${(refund.cents / 100).toFixed(2)}.`);
}

function callTool(name: string, input: object): Reply {
  const start = { index: 0, id: `call_${name}`, type: "function", function: { name, arguments: "" } };
  const rest = { index: 0, function: { arguments: JSON.stringify(input) } };
  return stream([{ tool_calls: [start] }, { tool_calls: [rest] }], "tool_calls");
}

function say(text: string): Reply {
  return stream(
    text.split(/(?<=[.,])(?= )/).map((content) => ({ content })),
    "stop",
  );
}

function stream(deltas: object[], reason: string): Reply {
  const event = (delta: object, finish_reason: string | null) => ({
    data: { id: "chatcmpl-1", object: "chat.completion.chunk", choices: [{ index: 0, delta, finish_reason }] },
  });
  return { sse: [...deltas.map((delta) => event({ role: "assistant", ...delta }, null)), event({}, reason), "[DONE]"] };
}
