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
  - tutorial.md
  - Guides:
      - seismic.md
      - assimilation.md
      - diffrax.md
      - training.md
      - troubleshooting.md
      - clusters.md
      - gpu.md
  - Reference:
      - offload.md
      - streams.md
      - verify.md
      - planning.md
      - transformations.md
      - sampling.md
      - compression.md
      - save-load.md
      - stores.md
      - failures.md
      - resume.md
      - command.md
      - api.md
      - benchmarks.md
      - backends.md
      - format.md
  - For maintainers:
      - architecture.md
      - fuzzing.md
