from unittest.mock import patch

from django.core import mail
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import TestCase

from documents import tasks
from documents.models import Document, Tenant
from postroad.testing import Kit


class PipelineTests(TestCase):
    def setUp(self):
        self.kit = self.enterContext(Kit())
        self.enterContext(patch("documents.text.PAGE_LENGTH", 10))

    def upload(self, slug, content):
        file = SimpleUploadedFile("notes.txt", content)
        return self.client.post(f"/{slug}/upload", {"file": file})

    def test_an_upload_is_summarized_and_can_be_found(self):
        self.upload("acme", b"Cats purr. Dogs bark.")
        self.assertContains(self.client.get("/acme/"), "Waiting to start")
        self.kit.drain(inline=True, twice=True)

        self.assertContains(self.client.get("/acme/?q=dogs"), "Cats purr. Dogs bark.")
        self.assertContains(self.client.get("/acme/?q=fish"), "No documents")
        self.assertContains(self.client.get("/globex/?q=dogs"), "No documents")
        assert self.kit.dead() == []

    def test_a_paying_tenant_has_priority(self):
        for slug, priority in (("acme", "high"), ("globex", "normal")):
            self.upload(slug, b"Cats purr.")
            with patch("documents.tasks.summarize_page", wraps=tasks.summarize_page) as task:
                self.kit.drain(inline=True)

            task.using.assert_called_with(priority=priority)

    def test_requests_to_reindex_are_merged(self):
        document = Document.objects.create(tenant=Tenant.objects.get(slug="acme"), summary="Cats.")
        for _ in range(3):
            tasks.reindex.enqueue(document.tenant_id)
        with patch("documents.tasks.words", wraps=tasks.words) as words:
            self.kit.drain(inline=True)

        words.assert_called_once_with("Cats.")

    def test_a_cancelled_upload_is_not_summarized(self):
        self.upload("acme", b"Cats purr.")
        self.client.post(f"/acme/cancel/{Document.objects.get().pk}")
        self.kit.drain(inline=True)

        self.assertContains(self.client.get("/acme/"), "Cancelled")

    def test_a_page_that_keeps_failing_fails_its_document(self):
        self.upload("acme", b"Cats purr.")
        broken = patch("documents.tasks.key_sentence", side_effect=OSError("smudged"))
        with broken, self.assertLogs("postroad"):
            self.kit.drain(inline=True)

        self.assertContains(self.client.get("/acme/"), "smudged")

    def test_a_file_that_is_not_text_is_refused(self):
        self.assertContains(self.upload("acme", b"\x89PNG"), "not plain text", status_code=400)
        assert self.kit.sent(tasks.process) == []

    def test_a_schedule_is_checked(self):
        for cron, status in (("0 9 * * MON", 302), ("Mondays", 400), ("", 302)):
            form = {"report_cron": cron, "timezone": "Europe/Paris"}
            assert self.client.post("/acme/schedule", form).status_code == status

    def test_a_report_counts_the_summaries(self):
        self.upload("acme", b"Cats purr.")
        self.kit.drain(inline=True)
        tasks.send_report(Tenant.objects.get(slug="acme").pk)  # The kit sends no ticks.

        assert mail.outbox[0].body == "Summaries so far: 1"
