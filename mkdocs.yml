# Built by Zensical: python3 scripts/run.py zensical build --strict
site_name: caselock
use_directory_urls: false # so that the site also opens from disk

theme:
  font: false # hospital machines are often offline, so nothing is loaded from the network
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections

validation:
  links:
    not_found: warn
    anchors: warn

markdown_extensions:
  - admonition
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - sane_lists
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # read the source, and import nothing
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true # so that every field of a settings or result class is listed
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial:
      - installation.md
      - tutorial.md
      - tutorial-year.md
  - How-to guides:
      - guide.md
      - python.md
      - operation.md
      - release.md
      - evidence.md
      - survival.md
      - characteristics.md
      - model-card.md
      - readers.md
      - slides.md
      - slide-formats.md
      - slide-studies.md
      - adapt.md
      - biomarkers.md
      - response.md
      - omics-discovery.md
      - therapy.md
      - saved-models.md
  - In the browser:
      - web.md
      - worklist.md
      - dashboard.md
      - web-data.md
      - patient-form.md
      - reader-sessions.md
      - http-api.md
  - In the laboratory:
      - laboratory-it.md
      - hl7.md
      - dicom.md
      - fhir.md
      - notifications.md
      - backups.md
      - erasure.md
  - Reference:
      - glossary.md
      - commands.md
      - settings.md
      - files.md
      - inputs.md
      - ledger.md
      - reports.md
      - API reference:
          - api/index.md
          - api/caselock.md
          - api/stats.md
          - api/results.md
          - api/slides.md
          - api/tabular.md
          - api/tasks.md
          - api/extensions.md
      - architecture.md
      - speed.md
  - Methods:
      - thresholds.md
      - monitoring.md
      - evidence-methods.md
      - reader-methods.md
      - response-methods.md
      - papers.md
