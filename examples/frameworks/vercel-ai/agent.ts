// A billing agent on the Vercel AI SDK. It reads its task on stdin, and prints its answer.
import { text } from "node:stream/consumers";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const sendEmail = tool({
  description: "Send an email to a customer.",
  inputSchema: z.object({ to: z.string(), subject: z.string(), text: z.string() }),
  execute: async (mail): Promise<string> => {
    const response = await fetch("https://api.resend.com/emails", {
      method: "POST",
      headers: { authorization: `Bearer ${process.env.RESEND_API_KEY}`, "content-type": "application/json" },
      body: JSON.stringify({ from: "billing@shop.example", ...mail }),
    });
    if (!response.ok) throw new Error(`The mail service answered ${response.status}.`);
    return "Sent.";
  },
});

const result = await generateText({
  model: openai("gpt-4.1"),
  instructions: "You remind customers of invoices.",
  prompt: (await text(process.stdin)).trim(),
  tools: { send_email: sendEmail },
  stopWhen: stepCountIs(5),
});
console.log(result.text);
