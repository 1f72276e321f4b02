"""{{name}}: has a model draft a reminder, and mails it."""

import os

import bulwark
import httpx2
from openai import OpenAI

ATTEMPTS = 3

model = OpenAI()
mail = httpx2.Client(base_url=os.environ["MAIL_URL"], timeout=2)


def send(text: str) -> str:
    for _ in range(ATTEMPTS):
        # With no idempotency key, trying again can send the message twice. `bulwark chaos` finds that.
        try:
            response = mail.post("/v1/messages", json={"text": text})
        except httpx2.TransportError:
            continue
        if response.status_code < 500:
            return str(response.raise_for_status().json()["id"])
    raise RuntimeError("the mail service never answered")


@bulwark.agent
def run(task: str) -> str:
    completion = model.chat.completions.create(
        model="gpt-4o-mini",
        messages=[{"role": "system", "content": "Draft a short, polite email."}, {"role": "user", "content": task}],
    )
    return f"Sent {send(completion.choices[0].message.content or task)}."


if __name__ == "__main__":
    run.main()
