site_name: Postroad
site_description: Tasks, events and workflows between Python services
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/
watch: [README.md, ARCHITECTURE.md, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from another host.
  icon:
    logo: material/email-fast-outline
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]
extra:
  generator: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      # The full stop is a separator too, so that "enqueue" finds `task.enqueue(...)`.
      separator: '[\s\-.,:=()\[\]"/@]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Contents: index.md
      - Overview: overview.md
      - tutorial.md
      - celery.md
  - Write handlers:
      - tasks-and-events.md
      - transactions.md
      - results.md
      - workflows.md
      - scheduling.md
      - flow-control.md
      - tenants.md
      - batches.md
      - testing.md
      - frameworks.md
      - other-languages.md
  - Run them:
      - workers.md
      - deploying.md
      - operating.md
      - dashboard.md
      - admin.md
  - Brokers:
      - brokers.md
      - sqlite.md
      - postgres.md
      - rabbitmq.md
      - redis.md
      - kafka.md
      - sqs.md
  - Reference:
      - guarantees.md
      - options.md
      - payloads.md
      - api.md
      - cli.md
      - formats.md
      - benchmarks.md
      - architecture.md
