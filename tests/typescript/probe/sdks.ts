// Each SDK gets a tool call, and then streams the answer. With no argument it keeps its own timeout.

import { openai as provider } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { generateText, streamText, tool } from "ai";
import OpenAI from "openai";
import { z } from "zod";

const QUESTION = { role: "user", content: "How warm is Málaga?" } as const;
const PARAMETERS = { type: "object", properties: { city: { type: "string" } } } as const;

const openaiClient = new OpenAI();
const anthropicClient = new Anthropic();

const limit = (ms?: string) => (ms === undefined ? {} : { timeout: Number(ms) });
const weather = (input: unknown) => `21 in ${(input as { city: string }).city}`;

export async function openai(ms?: string): Promise<string | null> {
  const { completions } = openaiClient.chat;
  const tools = [{ type: "function", function: { name: "weather", parameters: PARAMETERS } } as const];
  const { choices } = await completions.create({ model: "gpt-4o-mini", messages: [QUESTION], tools }, limit(ms));
  const message = choices[0]?.message;
  const call = message?.tool_calls?.[0];
  if (!message || call?.type !== "function") throw new Error("no tool call");
  const result = {
    role: "tool",
    tool_call_id: call.id,
    content: weather(JSON.parse(call.function.arguments)),
  } as const;
  return completions.stream({ model: "gpt-4o-mini", messages: [QUESTION, message, result] }, limit(ms)).finalContent();
}

export async function anthropic(ms?: string): Promise<string> {
  const request = {
    model: "claude-haiku-4-5",
    max_tokens: 100,
    tools: [{ name: "weather", input_schema: PARAMETERS }],
  };
  const { content } = await anthropicClient.messages.create({ ...request, messages: [QUESTION] }, limit(ms));
  const [call] = content;
  if (call?.type !== "tool_use") throw new Error("no tool call");
  const messages: Anthropic.MessageParam[] = [
    QUESTION,
    { role: "assistant", content },
    { role: "user", content: [{ type: "tool_result", tool_use_id: call.id, content: weather(call.input) }] },
  ];
  return anthropicClient.messages.stream({ ...request, messages }, limit(ms)).finalText();
}

export async function ai(ms?: string): Promise<string> {
  const inputSchema = z.object({ city: z.string().regex(/^\p{Lu}\p{L}+$/u) });
  const request = {
    model: provider.chat("gpt-4o-mini"),
    tools: { weather: tool({ inputSchema, execute: weather }) },
    ...limit(ms),
  };
  const { responseMessages } = await generateText({ ...request, messages: [QUESTION] });
  let text = "";
  for await (const part of streamText({ ...request, messages: [QUESTION, ...responseMessages] }).stream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") text += part.text;
  }
  return text;
}
