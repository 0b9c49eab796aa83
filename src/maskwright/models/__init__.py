"""Model families, their networks, and the saved model. timm and smp are imported only by the models that need them."""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Read once, when the hub's client is imported.
