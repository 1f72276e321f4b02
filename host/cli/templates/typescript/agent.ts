import { agent } from "@bulwark/sdk";
import OpenAI from "openai";

const ATTEMPTS = 3;
const TIMEOUT_MS = 2000;

// Reads OPENAI_BASE_URL and OPENAI_API_KEY.
const openai = new OpenAI();

export default agent(async (task) => {
  const completion = await openai.chat.completions.create({
    model: "gpt-4o-mini",
    messages: [
      { role: "system", content: "Draft a short, polite email. Reply with its text alone." },
      { role: "user", content: task },
    ],
  });
  const text = completion.choices[0]?.message.content;
  if (!text) throw new Error("the model drafted nothing");
  return `Sent ${await send(text)}.`;
});

/** Returns the message's id. A request that timed out may still have gone through, so a retry can send it twice. */
async function send(text: string): Promise<string> {
  let failure: unknown;
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    let response: Response, body: string;
    try {
      response = await fetch(`${process.env.MAIL_URL}/v1/messages`, {
        method: "POST",
        headers: { "content-type": "application/json" },
        body: JSON.stringify({ text }),
        signal: AbortSignal.timeout(TIMEOUT_MS),
      });
      body = await response.text();
    } catch (error) {
      failure = error;
      continue;
    }
    if (response.ok) return (JSON.parse(body) as { id: string }).id;
    failure = new Error(`the mail service answered ${response.status}`);
    if (response.status < 500) break;
  }
  throw failure;
}
