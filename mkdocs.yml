site_name: untrojan
site_description: Scan, explain, trace and repair backdoors in image classifiers
exclude_docs: "*.py"
validation: { anchors: warn, omitted_files: warn }

nav:
  - index.md
  - tutorial.md
  - How to:
      - scanning.md
      - gate.md
      - explaining.md
      - tracing.md
      - repairing.md
      - other-models.md
      - planting.md
  - Reference:
      - formats.md
      - results.md
      - api.md
      - glossary.md
      - Changelog: changelog.md
  - Background:
      - method.md
      - benchmarks.md
      - papers.md
  - Contributors:
      - contributing.md
      - architecture.md

theme:
  name: readthedocs
  highlightjs: false # or every reader's browser would fetch it from elsewhere

extra_css: [tables.css]

markdown_extensions:
  - toc: { permalink: true }

hooks: [docs/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["docs/hooks.py:CommentsAsDocstrings"]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            show_source: false
            show_bases: false
