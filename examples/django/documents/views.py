from django.db import transaction
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from documents.forms import ScheduleForm, UploadForm
from documents.models import Document, Page, Tenant
from documents.tasks import process, send_report
from documents.text import words
from postroad import use_tid


def home(request, slug, rejected_form=None):
    tenant = get_object_or_404(Tenant, slug=slug)
    documents = tenant.documents.order_by("-pk")
    for word in words(request.GET.get("q", "")):
        documents = documents.filter(pk__in=tenant.search_index.get(word, []))
    context = {
        "tenant": tenant,
        "tenants": Tenant.objects.order_by("slug").only("slug", "is_paying"),
        "rows": [(each, process.receipt(each.workflow_id).status()) for each in documents[:20]],
        "rejected_form": rejected_form,
    }
    return render(request, "documents/home.html", context, status=400 if rejected_form else 200)


@require_POST
def upload(request, slug):
    tenant = get_object_or_404(Tenant, slug=slug)
    form = UploadForm(request.POST, request.FILES)
    if not form.is_valid():
        return home(request, slug, form)
    with transaction.atomic():  # The workflow starts if and only if the rows commit.
        document = tenant.documents.create(name=form.cleaned_data["file"].name)
        pages = Page.objects.bulk_create(Page(document=document, text=text) for text in form.pages)
        with use_tid(document.workflow_id):  # For `postroad trace document-7`.
            process.using(id=document.workflow_id).enqueue(
                tenant.pk, document.pk, [page.pk for page in pages], tenant.is_paying
            )
    return redirect("home", slug)


@require_POST
def cancel(request, slug, pk):
    document = get_object_or_404(Document, tenant__slug=slug, pk=pk)
    process.receipt(document.workflow_id).cancel()  # This cancels its page tasks too.
    return redirect("home", slug)


@require_POST
def schedule(request, slug):
    form = ScheduleForm(request.POST, instance=get_object_or_404(Tenant, slug=slug))
    if not form.is_valid():
        return home(request, slug, form)
    with transaction.atomic():  # The row and the schedule change together.
        tenant = form.save()
        if cron := tenant.report_cron:
            send_report.schedule(slug, cron=cron, timezone=tenant.timezone).save(tenant.pk)
        else:
            send_report.schedule(slug).delete()
    return redirect("home", slug)
