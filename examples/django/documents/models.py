from django.db import models


class Tenant(models.Model):
    slug = models.SlugField(unique=True)
    email = models.EmailField()
    is_paying = models.BooleanField(default=False)
    report_cron = models.CharField(max_length=100, blank=True)
    timezone = models.CharField(max_length=100, default="UTC")
    search_index = models.JSONField(default=dict)  # Each word, with the ids of its documents.


class Document(models.Model):
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="documents")
    name = models.CharField(max_length=255)
    summary = models.TextField(blank=True)

    @property
    def workflow_id(self) -> str:
        return f"document-{self.pk}"


class Page(models.Model):
    document = models.ForeignKey(Document, models.CASCADE, related_name="pages")
    text = models.TextField()
