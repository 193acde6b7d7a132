site_name: freshrank
site_description: Retrains click and feed ranking models every day, unattended.
theme:
  name: material
  font: false  # The site loads nothing from elsewhere.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
nav:
  - index.md
  - tutorial.md
  - How to:
      - logs.md
      - python.md
      - experiments.md
      - serving.md
      - operations.md
      - releases.md
      - deployment.md
      - state.md
      - runbook.md
  - Reference:
      - spec.md
      - commands.md
      - data.md
      - counters.md
      - records.md
      - models.md
      - gate.md
      - alerts.md
      - infrastructure.md
      - performance.md
      - comparison.md
      - glossary.md
      - contributing.md
