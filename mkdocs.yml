site_name: diskvjp
theme: readthedocs
markdown_extensions: [tables, toc, fenced_code]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - index.md
  - Using it:
      - planning.md
      - transformations.md
      - offload.md
      - verify.md
      - streams.md
      - inversion.md
      - save-load.md
      - compression.md
      - examples.md
      - recipes.md
  - Running it:
      - stores.md
      - failures.md
      - resume.md
      - clusters.md
      - command.md
  - Reference:
      - api.md
      - benchmarks.md
      - backends.md
      - format.md
      - architecture.md
      - fuzzing.md
