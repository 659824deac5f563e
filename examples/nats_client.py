"""Submits, polls and cancels a job over Sunward's NATS API.

pip install nats-py
SUNWARD_CLIENT=~/.local/state/sunward/fleet/client.json python3 nats_client.py
"""

import asyncio
import json
import os
import ssl
import uuid
from pathlib import Path
from typing import Any

import nats


async def main() -> None:
    client = json.loads(Path(os.environ["SUNWARD_CLIENT"]).read_text())
    connection = await nats.connect(
        client["urls"],
        user=client["user"],
        password=client["password"],
        inbox_prefix=client["inbox_prefix"],
        tls=ssl.create_default_context(cadata=client["ca"]) if "ca" in client else None,
    )

    async def ask(verb: str, request: dict[str, Any]) -> dict[str, Any]:
        subject = f"{client['subject_prefix']}.{verb}"
        message = await connection.request(subject, json.dumps(request).encode(), timeout=10)
        reply: dict[str, Any] = json.loads(message.data)
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        return reply

    async def poll(job: str, while_state: str) -> dict[str, Any]:
        while (status := await ask("job.status", {"id": job}))["state"] == while_state:
            await asyncio.sleep(0.1)
        return status

    # After a timeout, a client cannot know whether its submit arrived. The key makes it safe to resend.
    submit = {"key": str(uuid.uuid4()), "job": {"command": ["sleep", "600"], "gpus": 1}}
    job = (await ask("job.submit", submit))["id"]
    print("submitted", job)
    print("the same key gives", (await ask("job.submit", submit))["id"])

    status = await poll(job, while_state="pending")
    print(job, "is", status["state"], "in", status["region"])

    await ask("job.cancel", {"id": job})
    print(job, "is", (await poll(job, while_state="running"))["state"])
    await connection.close()


asyncio.run(main())
