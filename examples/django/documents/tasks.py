"""The pipeline. A crash can make a task run again, so each database write is safe to repeat."""

from collections import defaultdict

from django.core.mail import send_mail
from django.db import transaction
from mysite.bus import app

from documents.models import Document, Page, Tenant
from documents.text import key_sentence, words
from postroad import results


@app.workflow("document.process")
def process(tenant_id: int, document_id: int, page_ids: list[int], is_paying: bool) -> None:
    # A workflow must do the same on each run, so it makes no queries of its own.
    summarize = summarize_page.using(priority="high" if is_paying else "normal")
    sentences = results([summarize.enqueue(tenant_id, page_id) for page_id in page_ids])
    merge.enqueue(document_id, sentences).result()


@app.task(
    "page.summarize",
    isolate=True,  # Each call has a process, and so a core, and is killed at its timeout.
    concurrency=2,
    timeout="2m",
    attempts=3,
    priority="normal",
    tenant="tenant_id",  # Tenants of one priority take turns, however long their documents are.
)
def summarize_page(tenant_id: int, page_id: int) -> str:
    return key_sentence(Page.objects.get(pk=page_id, document__tenant=tenant_id).text)


@app.task("document.merge")
def merge(document_id: int, sentences: list[str]) -> None:
    with transaction.atomic():
        document = Document.objects.get(pk=document_id)
        document.summary = " ".join(sentences)
        document.save()
        reindex.enqueue(document.tenant_id)


@app.task("tenant.reindex", key="tenant_id", debounce="3s")
def reindex(tenant_id: int) -> None:
    """Documents that finish close together cause one rebuild."""
    index = defaultdict(list)
    for document in Document.objects.filter(tenant=tenant_id):
        for word in words(document.summary):
            index[word].append(document.pk)
    Tenant.objects.filter(pk=tenant_id).update(search_index=index)


@app.task("report.send")
def send_report(tenant_id: int) -> None:
    tenant = Tenant.objects.get(pk=tenant_id)
    count = tenant.documents.exclude(summary="").count()
    send_mail("Your documents", f"Summaries so far: {count}", None, [tenant.email])
