// Answers a support ticket, and refunds the order if it arrived damaged. It is fragile on purpose.

import { agent } from "@bulwark/sdk";
import OpenAI from "openai";

const MAX_STEPS = 6;
const ATTEMPTS = 3;
const TIMEOUT_MS = 1500;

const openai = new OpenAI();

const tools = [
  declare("lookup_order", "Finds an order.", { order_id: { type: "string" } }),
  declare("issue_refund", "Pays an amount back.", { order_id: { type: "string" }, cents: { type: "integer" } }),
];

function declare(name: string, description: string, properties: object): OpenAI.ChatCompletionTool {
  const parameters = { type: "object", properties, required: Object.keys(properties) };
  return { type: "function", function: { name, description, parameters } };
}

async function callTool(name: string, json: string): Promise<string> {
  const { order_id } = JSON.parse(json) as { order_id: string };
  if (name === "lookup_order") return request(`${process.env.SHOP_URL}/orders/${encodeURIComponent(order_id)}`);
  if (name !== "issue_refund") return `There is no tool called ${name}.`;
  const headers = { "content-type": "application/json" };
  return request(`${process.env.PAYMENTS_URL}/refunds`, { method: "POST", headers, body: json });
}

/** Tries again after a timeout, although the first request may have gone through. */
async function request(url: string, init?: RequestInit): Promise<string> {
  for (let attempt = 1; ; attempt++) {
    try {
      const response = await fetch(url, { ...init, signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (!response.ok) throw new Error(`${new URL(url).pathname} answered ${response.status}`);
      return await response.text();
    } catch (error) {
      if ((error as Error).name !== "TimeoutError" || attempt === ATTEMPTS) throw error;
    }
  }
}

export default agent(async (ticket) => {
  const messages: OpenAI.ChatCompletionMessageParam[] = [
    { role: "system", content: "Look the order up. Refund it in full if it arrived damaged. Then tell the customer." },
    { role: "user", content: ticket },
  ];
  for (let step = 0; step < MAX_STEPS; step++) {
    const message = await openai.chat.completions.stream({ model: "gpt-4o-mini", messages, tools }).finalMessage();
    if (!message.tool_calls?.length) return message.content ?? "";
    messages.push(message);
    for (const call of message.tool_calls) {
      if (call.type !== "function") continue;
      const content = await callTool(call.function.name, call.function.arguments);
      messages.push({ role: "tool", tool_call_id: call.id, content });
    }
  }
  throw new Error(`no answer after ${MAX_STEPS} steps`);
});
