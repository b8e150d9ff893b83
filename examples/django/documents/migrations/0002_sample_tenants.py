from django.db import migrations


def add_tenants(apps, schema_editor):
    tenants = apps.get_model("documents", "Tenant").objects
    tenants.create(slug="acme", email="acme@example.com", is_paying=True)
    tenants.create(slug="globex", email="globex@example.com")
    tenants.create(slug="initech", email="initech@example.com")


class Migration(migrations.Migration):
    dependencies = [("documents", "0001_initial")]
    operations = [migrations.RunPython(add_tenants, migrations.RunPython.noop)]
