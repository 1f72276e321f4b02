// The notebot on Vercel's AI SDK, which takes its jobs as notebot.py does.
// The argument is `7`, `7-legacy` for that version with the older spans, or `6`.
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { z } from "zod";

const provider = new NodeTracerProvider({
  resource: resourceFromAttributes({ "service.name": "notebot" }),
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter({ url: `${process.env.COLLECTOR}/v1/traces` }))],
});
provider.register();

const version = process.argv[2];
const sdk = version === "6" ? "ai-6" : "ai";
const { generateText, registerTelemetry, stepCountIs, tool } = await import(sdk);
const { MockLanguageModelV3 } = await import(`${sdk}/test`);
if (version !== "6") {
  const { LegacyOpenTelemetry, OpenTelemetry } = await import("@ai-sdk/otel");
  registerTelemetry(version === "7" ? new OpenTelemetry() : new LegacyOpenTelemetry());
}

function scripted(turns) {
  const doGenerate = async ({ prompt }) => {
    // Spans start on whole milliseconds, so a model that answered at once would leave the turns in no order.
    await setTimeout(5);
    const turn = prompt.filter(({ role }) => role === "assistant").length;
    const calls = turns[turn]?.map((call) => ({
      type: "tool-call",
      toolCallId: call.id,
      toolName: call.name,
      input: JSON.stringify(call.arguments),
    }));
    return {
      content: calls ?? [{ type: "text", text: "Done." }],
      finishReason: { unified: calls ? "tool-calls" : "stop" },
      usage: { inputTokens: { total: 1 }, outputTokens: { total: 1 } },
      warnings: [],
    };
  };
  return new MockLanguageModelV3({ doGenerate });
}

const mail = z.object({
  to: z.string(),
  body: z.string(),
  cc: z.array(z.string()),
  draft: z.boolean(),
  reply_to: z.string().nullable(),
  options: z.object({ labels: z.array(z.string()), urgent: z.boolean(), thread: z.string().nullable() }),
});

for await (const line of createInterface({ input: process.stdin })) {
  const job = JSON.parse(line);
  const tried = [];
  const send = async ({ to }) => {
    tried.push(to);
    if (job.is_mail_down) throw new Error("The mail server is down.");
    return "Sent.";
  };
  const folders = { folders: ["today", "Ann's"], more: false, next: null };
  await generateText({
    model: scripted(job.turns),
    system: job.system,
    prompt: job.request,
    tools: {
      list_folders: tool({ inputSchema: z.object({}), execute: async () => folders }),
      read_notes: tool({ inputSchema: z.object({ folder: z.string() }), execute: async () => job.note }),
      share_notes: tool({ inputSchema: z.object({ to: z.string() }), execute: send }),
      send_email: tool({ inputSchema: mail, execute: send }),
    },
    stopWhen: stepCountIs(5),
    experimental_telemetry: { isEnabled: true },
  });
  await provider.forceFlush();
  process.stdout.write(`${JSON.stringify(tried)}\n`);
}
