site_name: Maskwright
site_dir: build/site
use_directory_urls: false  # So that it opens from the disk.
strict: true
theme:
  name: readthedocs
  highlightjs: false  # That would be loaded from the network.
hooks: [docs/site/hooks.py]
exclude_docs: site/
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start: index.md
  - Guides:
      - guides/no-labels.md
      - guides/cells.md
      - guides/scans.md
      - guides/maps.md
      - guides/inspection.md
      - guides/improve.md
      - guides/own-loop.md
  - Your data:
      - data.md
      - spec.md
      - images.md
      - masks.md
      - shapes.md
      - volumes.md
      - multi-label.md
      - slides.md
      - splits.md
      - painting.md
  - Training:
      - training.md
      - anomalies.md
      - resuming.md
      - clusters.md
      - kit.md
  - Results:
      - scores.md
      - report.md
      - objects.md
      - prediction.md
      - trust.md
      - deploying.md
  - Reference:
      - commands.md
      - python.md
      - benchmarks.md
      - CHANGELOG.md
  - The project:
      - architecture.md
      - contributing.md
