from django import forms

from documents.models import Tenant
from documents.tasks import send_report
from documents.text import split_pages

MAX_BYTES = 5_000_000


class UploadForm(forms.Form):
    file = forms.FileField()

    def clean_file(self):
        file = self.cleaned_data["file"]
        if file.size > MAX_BYTES:
            raise forms.ValidationError(f"{file.name} is over {MAX_BYTES:,} bytes. Split it.")
        text = file.read().decode("utf-8-sig", errors="replace")
        if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text or not text.strip():
            raise forms.ValidationError(f"{file.name} is not plain text. Save it as UTF-8 text.")
        self.pages = split_pages(text)
        return file


class ScheduleForm(forms.ModelForm):
    class Meta:
        model = Tenant
        fields = ("report_cron", "timezone")

    def clean(self):
        cron, timezone = self.cleaned_data.get("report_cron"), self.cleaned_data.get("timezone")
        if cron and timezone:
            try:
                send_report.schedule(self.instance.slug, cron=cron, timezone=timezone)
            except ValueError as error:
                raise forms.ValidationError(str(error)) from None
