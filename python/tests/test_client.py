"""Tests of the client. tests/python.rs runs them in a live fleet's folder, with the binary in $SUNWARD."""

import asyncio
import json
import os
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sunward.client import Client, Job, LogPart, Status, SunwardError


def schema_fields(name):
    return set(json.loads(subprocess.check_output([os.environ["SUNWARD"], "schema", name]))["properties"])


class ClientTest(unittest.TestCase):
    def setUp(self):
        self.client = Client()
        self.addCleanup(self.client.close)

    def refusal(self, call, *arguments, **options):
        with self.assertRaises(SunwardError) as caught:
            call(*arguments, **options)
        return caught.exception

    def test_a_job_is_followed_to_its_end_and_its_code_is_given(self):
        job = self.client.submit({"command": "echo één; sleep 0.5; echo two; exit 3", "class": "tuning"})

        parts = list(self.client.logs(job, follow=True))
        status = self.client.wait(job)

        self.assertEqual("".join(part["text"] for part in parts), "één\ntwo\n")
        self.assertEqual(status["state"], "failed")
        self.assertEqual(status["exit_code"], 3)
        self.assertEqual(set(parts[0]), set(LogPart.__annotations__))
        self.assertLessEqual(set(Status.__annotations__), set(status))

    def test_a_log_of_several_pages_is_returned_in_full(self):
        job = self.client.submit({"command": ["seq", "300000"]})
        self.client.wait(job)

        text = "".join(part["text"] for part in self.client.logs(job))

        self.assertTrue(text == "".join(f"{number}\n" for number in range(1, 300_001)))

    def test_a_repeated_key_returns_the_same_job_or_a_conflict(self):
        job = self.client.submit({"command": [Path("/bin/true")]}, key="k")

        self.assertEqual(self.client.submit({"command": ["/bin/true"]}, key="k"), job)
        self.assertEqual(self.refusal(self.client.submit, {"command": "false"}, key="k").code, "key_conflict")

    def test_a_wait_times_out_with_the_reason_and_a_cancel_ends_it(self):
        job = self.client.submit({"command": "true", "hold": True})

        with self.assertRaisesRegex(TimeoutError, "held"):
            self.client.wait(job, timeout=0.1)
        self.client.cancel(job)

        self.assertEqual(self.client.wait(job)["state"], "cancelled")

    def test_a_bad_request_is_refused_without_retries_and_names_the_field(self):
        self.assertIn("gpus", str(self.refusal(self.client.submit, {"command": "true", "gpu": 1})))
        self.assertEqual(self.refusal(self.client.wait, "tokyo-99999").code, "not_found")
        self.assertEqual(self.refusal(self.client.submit, {"command": "x" * 2**24}).code, "invalid_request")

    def test_threads_and_a_running_event_loop_can_use_it(self):
        async def as_a_notebook():
            return self.client.submit({"command": "true"})

        with ThreadPoolExecutor(8) as threads:
            jobs = set(threads.map(lambda _: asyncio.run(as_a_notebook()), range(8)))

        self.assertEqual([self.client.wait(job)["state"] for job in jobs], ["succeeded"] * 8)

    def test_an_unusable_client_file_is_reported_without_its_password(self):
        def use(path):
            with Client(path) as client:
                client.call("fleet.status")

        good = json.loads(Path("fleet/client.json").read_text()) | {"password": "hunter2"}
        for text, complaint in [
            (json.dumps(good), "refused the login"),
            (json.dumps(good)[:-1], "bad.json: it is not a client file"),
            ("[]", "bad.json: it is not a client file"),
            ('{"password": "hunter2"}', "bad.json: it has no 'inbox_prefix'"),
            (json.dumps(good | {"version": 2}), "upgrade"),
            (json.dumps(good | {"creds": "hunter2"}), "`creds` names cannot be read"),
        ]:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "bad.json").write_text(text)
                error = self.refusal(use, Path(folder, "bad.json"))
            self.assertIn(complaint, str(error))
            self.assertNotIn("hunter2", repr(error))

    def test_the_type_of_a_job_has_every_field_of_the_api(self):
        self.assertEqual(set(Job.__annotations__), schema_fields("job") - {"version", "workdir"})
