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
      - guides/slides.md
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
      - Training, fine-tuning, distillation, semi-supervised: training.md
      - Anomaly detection: anomalies.md
      - Checkpoints and resuming: resuming.md
      - Multi-GPU (DDP), mixed precision, SLURM: clusters.md
      - The kit, for your own loop: kit.md
  - Results:
      - Evaluation and metrics: scores.md
      - The report and label review: report.md
      - Instance segmentation (watershed) and verdicts: objects.md
      - Prediction, sliding window, test-time augmentation: prediction.md
      - Out-of-distribution detection and calibration: trust.md
      - ONNX, HTTP server, labelling tools: deploying.md
  - Reference:
      - commands.md
      - python.md
      - benchmarks.md
      - CHANGELOG.md
  - The project:
      - architecture.md
      - contributing.md
